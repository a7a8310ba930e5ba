"""What the evaluator tells a task, and what a task tells it back."""

from __future__ import annotations

from msgspec import Struct

from hpcflow.graph.values import Value

# The outputs of a task.
RETURN = "return"
BRANCH = "branch"  # of a condition: `json` is the next branch or null, `data` why none could be chosen
YIELDED = "yielded"  # of a generator: its seeds
RESULTS = "results"  # of the evaluator: `json` lists the tasks whose outputs are the run's results

EVALUATOR = "(workflow)"
EVALUATE = "branching.evaluate"
CALL = "branching.call"
GENERATE = "branching.generate"
GATHER = "branching.gather"
FAIL = "branching.fail"


class Operand(Struct, omit_defaults=True, gc=False):
    """An argument, or a part of one. It refers to earlier operands by their position."""

    text: str
    task: str = ""  # it is this task's output,
    value: Value | None = None  # or this, with `parts` in its holes
    parts: tuple[int, ...] = ()
    base: int | None = None  # if set, `value` holds steps to take from that operand


class Call(Struct, omit_defaults=True, gc=False):
    subject: str
    target: str
    function: int | None = None  # the operand that is the function, if it was not given by name
    arguments: dict[str, int] = {}
    operands: list[Operand] = []
    choice: Value | None = None  # a condition's
    reserved: tuple[str, ...] = ()  # a generator's: the names of its results


class Gathering(Struct, gc=False):
    prefix: str
    patterns: tuple[str, ...]


class Failure(Struct, gc=False):
    message: str
