import datetime
import enum
import typing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcflow import Dict, File, List, Optional
from hpcflow.steps.execution import ChildNames, folder_of
from hpcflow.steps.parsing import parse
from hpcflow.steps.types import mismatch

Mode = enum.Enum("Mode", {"fast": "f", "exact": "e"})


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (int, np.int64(1), 1.0),
        (float, 1, "1"),
        (bool, np.True_, 1),
        (str, "", None),
        (File, "a", 1),
        (Mode, Mode.fast, "fast"),
        (List, [1], (1,)),
        (List[Optional[List[int]]], [None, [1]], [[None]]),
        (typing.List[int], [], ["1"]),  # noqa: UP006
        (Dict[str, float], {"a": 1}, {1: 1}),
        (tuple[int, str], (1, "a"), ("a", 1)),
        (tuple[int, str], (1, "a"), (1, 2, 3)),
        (tuple[int, ...], (1, 2), (1, "a")),
        (int | None, None, "1"),
        (List[int] | None, [1], ["1"]),
        (typing.Literal["a"], "a", "b"),
        (typing.Sequence[int], (1,), ["a"]),
        (typing.Callable[[int], int], len, 1),
    ],
)
def test_type_checks(kind, good, bad):
    assert not mismatch(kind, good)
    assert mismatch(kind, bad)


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (str, "007", "007"),
        (float, "1e-3", 0.001),
        (bool, "False", False),
        (Optional[int], "null", None),
        (Optional[str], "null", "null"),
        (int | str, "a", "a"),
        (Mode, "exact", Mode.exact),
        (List[Mode], '["fast"]', [Mode.fast]),
        (List[File], '["a"]', [File("/base/a")]),
        (Dict[int, tuple[int, int]], '{"1": [2, 3]}', {1: (2, 3)}),
        (datetime.date, "2020-01-02", datetime.date(2020, 1, 2)),
    ],
)
def test_parsing(kind, text, value):
    assert parse(kind, text, "/base") == value


@pytest.mark.parametrize(
    ("kind", "text"),
    [(bool, "maybe"), (list, "a,b"), (list, '"ab"'), (List[int], "[1.5]"), (dict, "[]"), (File, "")],
)
def test_text_that_does_not_fit(kind, text):
    with pytest.raises(ValueError, match="is not"):
        parse(kind, text)


NAMES = st.lists(st.text('ab."/', max_size=4), unique=True, max_size=6)


@given(NAMES, NAMES)
def test_full_names_and_folders_never_clash(children, grandchildren):
    parents = list(map(ChildNames("main").claim, children))
    names = parents + [name for parent in parents for name in map(ChildNames(parent).claim, grandchildren)]
    folders = {folder_of(name) for name in names}
    assert len(folders) == len(names)
    assert all(folder.count("/") == 2 for folder in folders)
