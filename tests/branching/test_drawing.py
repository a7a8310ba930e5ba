from msgspec import Raw, json
from msgspec.structs import replace

from hpcflow.branching.drawing import trace

WORKFLOW = """
    @tb.workflow
    class Main:
        @tb.jump("later")
        @tb.task
        def first(self):
            return tb.node("add", a=1)

        @tb.branch("later")
        @tb.task
        def second(self):
            return tb.node("add", a=self.first)
"""


def branches(groups, **changes):
    """The branch in which each task is drawn, after these changes to its payload."""
    edited = [replace(g, payload=Raw(json.encode(json.decode(g.payload) | changes))) for g in groups]
    return {spot.label: spot.boxes[0].label for spot in trace(edited).figures}


def test_a_tasks_branch_does_not_depend_on_its_messages(evaluate):
    groups = evaluate(WORKFLOW).groups.values()
    assert branches(groups, subject="reworded") == {"first": "entry", "second": "later"}


def test_a_task_of_format_1_is_drawn_in_its_branch(evaluate):
    groups = evaluate(WORKFLOW).groups.values()
    assert branches(groups, branch="") == {"first": "entry", "second": "later"}
