from hypothesis import given
from hypothesis import strategies as st

from hpcflow.instance.logs import encode_lines, read_lines
from hpcflow.instance.markers import MARKERS, Printed


def read_all(path):
    found, offset = [], 0
    while (batch := read_lines(str(path), offset, MARKERS))[0]:
        found, offset = found + batch[0], batch[1]
    return found


@given(st.lists(st.text(), max_size=5), st.data(), st.sampled_from([b"", b"\0" * 9 + b"\n", b"\0{}\n"]))
def test_a_log_cut_anywhere_reads_as_its_whole_lines(tmp_path_factory, texts, data, hole):
    written = [Printed(0, 1, text) for text in texts]
    whole = encode_lines(written)
    part = whole[: data.draw(st.integers(0, len(whole)))]
    path = tmp_path_factory.getbasetemp() / "cut.log"
    path.write_bytes(part + hole)
    assert read_all(path) == written[: part.count(b"\n")]


def test_a_line_longer_than_a_read_is_read_whole(tmp_path):
    written = [Printed(0, 1, "x" * 40_000_000), Printed(1, 1, "y")]
    (tmp_path / "log").write_bytes(encode_lines(written))
    assert read_all(tmp_path / "log") == written


def test_reading_stops_at_a_damaged_line(tmp_path):
    good = Printed(0, 1, "a")
    (tmp_path / "log").write_bytes(encode_lines([good]) + b'{"is":"fini\n' + encode_lines([good]))
    assert read_all(tmp_path / "log") == [good]
