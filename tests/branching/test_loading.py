"""Looking at a workflow without running it, and giving it variables."""

from pathlib import Path

import pytest

from hpcflow.branching import front_end
from hpcflow.branching.workflows import arguments_of
from hpcflow.util.errors import InputError
from support import REPOSITORY

ONE_VARIABLE = """
from pathlib import Path

@tb.workflow
class Main:
    x = tb.var()

    @tb.define
    def t(self):
        return self.x
"""


@pytest.mark.parametrize(
    ("root", "text", "value"),
    [
        ("Main(x=1)", "27", 27),
        ("Main(x=1)", "1e-3", 0.001),
        ("Main(x='a')", "007", "007"),
        ("Main(x='a')", "true", "true"),
        ("Main(x=True)", "False", False),
        ("Main(x=[])", '["a", null]', ["a", None]),
        ("Main(x=[])", "['a', None]", ["a", None]),
        ("Main(x=Path())", "/data", Path("/data")),
        ("Main()", "3", 3),
        ("Main()", "tin gold", "tin gold"),
    ],
)
def test_set_gives_a_value_like_the_one_it_replaces(load, root, text, value):
    [(_, instance)] = load(ONE_VARIABLE, root, x=text).roots
    assert repr(arguments_of(instance)) == repr({"x": value})


@pytest.mark.parametrize(
    ("root", "settings", "message"),
    [
        ("Main(x=1)", {"y": "1"}, "--set y: the workflow has no variable 'y'"),
        ("Main(x=1)", {"x": "many"}, "--set x: 'many' is not"),
        ("Main(x=1)", {"x": "1,5"}, "--set x: '1,5' is not"),
        ("Main(x=True)", {"x": "maybe"}, "neither true nor false"),
    ],
)
def test_a_wrong_setting_is_refused(load, root, settings, message):
    with pytest.raises(InputError, match=message):
        load(ONE_VARIABLE, root, **settings)


@pytest.fixture
def collatz(load):
    example = REPOSITORY / "examples/collatz"
    return load((example / "workflow.py").read_text(), "", (example / "tasks.py").read_text())


def test_the_outline_stops_at_the_first_condition(collatz):
    parity, evaluator = collatz.outline()
    assert evaluator.grows
    assert (parity.name, parity.folder) == ("iteration-001/parity", "tree/iteration-001/parity")
    assert front_end.describe("", parity, 0) == {"run": "is_even", "number": "5"}


def test_the_plan_has_every_branch(collatz):
    workflows = collatz.plan()["workflows"]
    assert list(workflows["Iteration"]["branches"]) == ["entry", "even", "odd", "merge"]
    members = workflows["Collatz"]["branches"]["entry"]["members"]
    assert members["iteration"]["workflow"] == "Iteration"
    assert members["sequence"]["uses"] == ["iteration", "number", "sequence"]
    assert members["arrived"]["if"] == {"True": "finish", "False": "entry"}
    assert collatz.warnings == []
