"""Which tasks exist, what they are called and what they wait for."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import REPOSITORY

CHOICE = """
@tb.workflow
class Main:
    x = tb.var()

    @tb._if({choice})
    @tb.define
    def pick(self):
        return self.x

    @tb.define
    def sibling(self):
        return 0

    @tb.branch("A")
    @tb.define
    def a(self):
        return "a"

    @tb.branch("B")
    @tb.define
    def b(self):
        return "b"
"""

COUNTER = """
@tb.workflow
class Counter:
    limit = tb.var()

    @tb.branch("entry", loop=True)
    @tb.task
    def count(self):
        return tb.node("add", a=self.Phi(default=0, entry=self.count))

    @tb._if(true="entry")
    @tb.branch("entry", loop=True)
    @tb.task
    def more(self):
        return tb.node("below", value=self.count, limit=self.limit)
"""

ARMS = """
@tb.workflow
class Arms:
    x = tb.var()

    @tb._if(true="left", false="right")
    @tb.task
    def pick(self):
        return tb.node("below", value=self.x, limit=5)

    @tb.branch("left")
    @tb.fixedpoint
    @tb.define
    def low(self):
        return "low"

    @tb.branch("right")
    @tb.define
    def high(self):
        return "high"
"""


@pytest.mark.parametrize(
    ("choice", "x", "arm"),
    [
        *(('true="A", false="B"', x, "a") for x in (True, 2, "yes", [0])),
        *(('true="A", false="B"', x, "b") for x in (False, 0, None, [])),
        ('true="A"', False, None),
        ('{"x": "A", "y": "B"}', "y", "b"),
        ('{1: "A", None: "B", 3: None}', 1, "a"),
        ('{1: "A", None: "B", 3: None}', None, "b"),
        ('{1: "A", None: "B", 3: None}', 3, None),
    ],
)
def test_a_condition_picks_one_branch(evaluate, choice, x, arm):
    run = evaluate(CHOICE.format(choice=choice), f"Main(x={x!r})")
    assert run.outputs == {"pick": x, "sibling": 0} | ({arm: arm} if arm else {})
    assert len(run.groups) == len(run.outputs)
    assert bytes(run.values["pick", "branch"].json) == (f'"{arm.upper()}"' if arm else "null").encode()
    if arm:
        assert run.needs(arm, control=True) == {"pick"}


def test_a_visit_waits_only_for_the_latest_condition(evaluate):
    run = evaluate(COUNTER, "Counter(limit=1001)", orders=1)
    assert run.outputs["count-001"] == 1
    assert run.outputs["count-1001"] == 1001
    assert len(run.groups) == 2002
    assert run.needs("count-1001", control=True) == {"more-1000"}
    assert run.needs("count-1001") == {"count-1000"}


JUMPS = """
@tb.workflow
class Inner:
    @tb.jump("late")
    @tb.define
    def early(self):
        return 1

    @tb.branch("late")
    @tb.task
    def last(self):
        return tb.node("{inner}", a=1)

@tb.workflow
class Main:
    @tb.jump("next")
    @tb.task
    def one(self):
        return tb.node("{outer}", a=1)

    @tb.jump("next")
    @tb.define
    def two(self):
        return 2

    @tb.jump("next")
    @tb.subworkflow
    def inner(self):
        return Inner()

    @tb.task
    def bystander(self):
        return tb.node("boom")

    @tb.branch("next")
    @tb.define
    def after(self):
        return 3
"""


@pytest.mark.parametrize(
    ("inner", "outer", "follows"), [("add", "add", True), ("boom", "add", False), ("add", "boom", False)]
)
def test_a_jump_is_followed_once_all_that_carry_it_have_succeeded(evaluate, inner, outer, follows):
    run = evaluate(JUMPS.format(inner=inner, outer=outer))
    assert ("after" in run.outputs) == follows
    assert run.outputs["two"] == 2


def test_each_branch_of_a_loop_counts_its_own_visits(evaluate):
    run = evaluate("""
        @tb.workflow
        class Main:
            @tb.jump("A")
            @tb.define
            def start(self):
                return 0

            @tb.branch("A", loop=True)
            @tb.task
            def a(self):
                return tb.node("add", a=self.Phi(entry=self.start, B=lambda: self.b))

            @tb.branch("A", loop=True)
            @tb.define
            def current(self):
                return self.Phi(entry=self.a, B=self.a)

            @tb.branch("A", loop=True)
            @tb.define
            def trail(self):
                return self.Phi(entry=[], B=[self.trail])

            @tb.branch("A", loop=True)
            @tb._if(true="B", false="end")
            @tb.task
            def more(self):
                return tb.node("below", value=self.a, limit=3)

            @tb.branch("B", loop=True)
            @tb.jump("A")
            @tb.task
            def b(self):
                return tb.node("add", a=self.a)

            @tb.branch("end")
            @tb.define
            def last(self):
                return [self.a, self.b]
    """)
    assert run.outputs == {
        "start": 0,
        "a-001": 1,
        "current-001": 1,
        "trail-001": [],
        "more-001": True,
        "b-001": 2,
        "a-002": 3,
        "current-002": 3,
        "trail-002": [[]],
        "more-002": False,
        "last": [3, 2],
    }


def test_phi_means_the_previous_visit_inside_containers_and_can_be_indexed(evaluate):
    run = evaluate(
        COUNTER
        + """
    @tb.branch("entry", loop=True)
    @tb.define
    def pair(self):
        chosen = self.Phi(default={"k": [None]}, entry={"k": [self.count]}, unused=self.never)
        return [chosen["k"][0], self.count]

    @tb.branch("never")
    @tb.task
    def never(self):
        raise AssertionError
""",
        "Counter(limit=2)",
    )
    assert (run.outputs["pair-001"], run.outputs["pair-002"]) == ([None, 1], [1, 2])
    assert not run.errors


def test_phi_may_list_only_a_default(evaluate):
    run = evaluate("""
        @tb.workflow
        class Main:
            @tb.define
            def only(self):
                return self.Phi(default=7)
    """)
    assert run.outputs == {"only": 7}


def test_a_loop_within_a_loop_is_read_at_its_last_visit(evaluate):
    run = evaluate(
        COUNTER
        + """
@tb.workflow
class Main:
    @tb.branch("entry", loop=True)
    @tb.subworkflow
    def inner(self):
        return Counter(limit=self.Phi(default=2, entry=self.total))

    @tb.branch("entry", loop=True)
    @tb.task
    def total(self):
        return tb.node("add", a=self.inner.count)

    @tb.branch("entry", loop=True)
    @tb._if(true="entry")
    @tb.task
    def again(self):
        return tb.node("below", value=self.total, limit=4)
"""
    )
    assert run.needs("total-001") == {"inner-001/count-002"}
    assert run.needs("total-002") == {"inner-002/count-003"}
    assert run.needs("inner-002/count-001", control=True) == {"again-001"}


OUTSIDE = (
    ARMS
    + """
@tb.workflow
class Main:
    x = tb.var()

    @tb.subworkflow
    def arms(self):
        return Arms(x=self.x)

    @tb.define
    def wants_low(self):
        return self.arms.low

    @tb.define
    def wants_high(self):
        return self.arms.high

    @tb.define
    def later(self):
        return self.wants_high
"""
)


@pytest.mark.parametrize(("x", "reached", "missed"), [(1, "low", "high"), (9, "high", "low")])
def test_a_reference_into_an_unchosen_arm_fails_its_consumer(evaluate, x, reached, missed):
    run = evaluate(OUTSIDE, f"Main(x={x})")
    assert run.outputs[f"wants_{reached}"] == reached
    assert f"arms/{missed}" not in run.groups
    assert list(run.errors) == [f"wants_{missed}"]
    assert f"it needs arms/{missed}, which was never reached" in run.errors[f"wants_{missed}"]


def test_a_failed_condition_cancels_those_who_wait_beyond_it(evaluate):
    run = evaluate(OUTSIDE, "Main(x='not a number')")
    cancelled = dict.fromkeys(["wants_low", "wants_high", "later"], "cancelled")
    assert run.states == {"arms/pick": "failed", **cancelled}


def test_subworkflows_may_feed_each_other(evaluate):
    run = evaluate("""
        @tb.workflow
        class Half:
            other = tb.var()

            @tb._if(true="on")
            @tb.define
            def first(self):
                return 1

            @tb.branch("on")
            @tb.task
            def second(self):
                return tb.node("add", a=self.other)

        @tb.workflow
        class Main:
            @tb.subworkflow
            def left(self):
                return Half(other=self.right.second)

            @tb.subworkflow
            def right(self):
                return Half(other=self.left.first)
    """)
    assert run.outputs["left/second"] == 3


NESTED = """
@tb.workflow
class Down:
    depth = tb.var()

    @tb._if(true="deeper", false="bottom")
    @tb.task
    def more(self):
        return tb.node("below", value=self.depth, limit=900)

    @tb.branch("deeper")
    @tb.task
    def step(self):
        return tb.node("add", a=self.depth)

    @tb.branch("deeper")
    @tb.jump("end")
    @tb.subworkflow
    def down(self):
        return Down(depth=self.step)

    @tb.branch("bottom")
    @tb.jump("end")
    @tb.define
    def floor(self):
        return self.depth

    @tb.branch("end")
    @tb.define
    def result(self):
        return self.Phi(deeper=self.down.result, bottom=self.floor)
"""


def test_deep_nesting_needs_no_stack(evaluate):
    run = evaluate(NESTED, "Down(depth=1)", orders=1)
    assert run.outputs["result"] == 900
    assert max(len(group.folder) for group in run.groups.values()) < 3100


def test_a_variable_handed_on_through_many_visits_needs_no_stack(evaluate):
    run = evaluate(
        """
@tb.workflow
class Holder:
    cargo = tb.var()

    @tb.define
    def idle(self):
        return 0
"""
        + COUNTER.replace('true="entry"', 'true="entry", false="end"')
        + """
    @tb.branch("entry", loop=True)
    @tb.subworkflow
    def holder(self):
        return Holder(cargo=self.Phi(default="gold", entry={"k": self.holder.cargo, "l": self.holder.cargo}))

    @tb.branch("end")
    @tb.define
    def unloaded(self):
        return self.holder.cargo.get("none", "empty")
""",
        "Counter(limit=1500)",
        orders=1,
    )
    assert run.outputs["unloaded"] == "empty"


def test_roots_have_their_own_subdirectories_and_may_refer_to_each_other(evaluate):
    run = evaluate(
        COUNTER
        + """
def workflow(runner):
    first = runner.with_subdirectory("a").run_workflow(Counter(limit=2))
    runner.with_subdirectory("b/").with_subdirectory(1).run_workflow(Counter(limit=first.count))
""",
        "",
    )
    assert run.needs("b/1/more-001") == {"b/1/count-001", "a/count-002"}
    assert run.outputs["b/1/more-002"] is False


def test_a_workflow_inherits_and_overrides_members(evaluate):
    run = evaluate(
        COUNTER
        + """
@tb.workflow
class Main(Counter):
    limit = tb.var(default=10)
    STRIDE = 5

    def so_far(self):
        return self.Phi(default=0, entry=self.count)

    @tb.branch("entry", loop=True)
    @tb.task
    def count(self):
        return tb.node("add", a=self.so_far(), b=self.STRIDE)
"""
    )
    assert run.outputs == {"count-001": 5, "more-001": True, "count-002": 10, "more-002": False}


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(2, 60))
def test_collatz_is_the_same_in_any_order(evaluate, number):
    example = REPOSITORY / "examples/collatz"
    texts = (example / "workflow.py").read_text(), "", (example / "tasks.py").read_text()
    run = evaluate(*texts, number=str(number))
    sequence = [number]
    while (last := sequence[-1]) != 1:
        sequence.append(3 * last + 1 if last % 2 else last // 2)
    assert run.outputs["result"] == sequence
    assert len(run.groups) == 5 * (len(sequence) - 1) + 1
