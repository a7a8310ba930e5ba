import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcflow.util.units import format_time, parse_size, parse_time


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("30:00", 1800),
        ("12:00:00", 43200),
        ("1-12", 129600),
        ("2-00:30", 174600),
        ("1h 30min", 5400),
    ],
)
def test_times_are_read_as_slurm_reads_them(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize(
    ("text", "size"), [("8G", 8 << 30), ("1.5 GB", 3 << 29), ("512Mi", 1 << 29), ("4k", 4096)]
)
def test_sizes_are_powers_of_1024(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "30", "soon", "1,5h", "-1h"])
def test_what_is_not_a_time_or_a_size_is_refused(text):
    with pytest.raises(ValueError, match="not a time"):
        parse_time(text)
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


@given(st.integers(0, 10**7))
def test_a_printed_time_reads_back_to_within_a_minute(seconds):
    assert 0 <= seconds - parse_time(format_time(seconds)) < 60
