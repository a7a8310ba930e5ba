import os
import sys
import time
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcflow.graph.values import Value, walk_promises
from hpcflow.util.child_python import ChildDied, call_in_subprocess
from hpcflow.util.errors import InputError
from hpcflow.util.files import tail, which
from hpcflow.yaml.source import read_yaml


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=8))
def test_a_walk_meets_each_promise_once_and_the_inner_ones_first(inner):
    values = {
        (str(n), ""): Value(needs=tuple((str(m), "") for m in numbers if m > n))
        for n, numbers in enumerate(inner)
    }
    order = [key for key, _ in walk_promises([("0", "")], values.get)]
    assert len(order) == len(set(order)) and order[-1] == ("0", "")
    for index, key in enumerate(order):
        assert set(values.get(key, Value()).needs) <= set(order[:index])


def test_a_call_in_a_subprocess_returns_raises_dies_or_times_out(tmp_path, monkeypatch):
    (tmp_path / "pickle.py").write_text("raise SystemExit('the working directory was searched')")
    monkeypatch.chdir(tmp_path)
    assert call_in_subprocess(os.getppid) == os.getpid()
    with pytest.raises(InputError, match="cannot be read"):
        call_in_subprocess(partial(read_yaml, "missing.yaml"))
    with pytest.raises(ChildDied, match="ended with 3"):
        call_in_subprocess(partial(sys.exit, 3))
    with pytest.raises(TimeoutError):
        call_in_subprocess(partial(time.sleep, 60), timeout=0.5)


def test_which_takes_the_path_from_the_given_environment_and_skips_what_cannot_run(tmp_path):
    for folder, mode in (("a", 0o644), ("b", 0o755)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "tool").touch(mode)
    assert which("tool", {"PATH": f"{tmp_path}/a:{tmp_path}/b"}) == f"{tmp_path}/b/tool"
    assert which("sh", {"PATH": str(tmp_path)}) == which("a", {"PATH": str(tmp_path)}) == ""


def test_tail_reads_the_end_of_what_is_there(tmp_path):
    (tmp_path / "log").write_bytes("é-end".encode())
    assert [tail(str(tmp_path / "log"), size) for size in (3, 5, 99)] == ["end", "\ufffd-end", "é-end"]
    assert tail(str(tmp_path / "missing"), 3) == ""
