"""What runs in a worker: a user's function, a generator, or the gathering of its results."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from itertools import islice
from typing import Any

from msgspec import Raw, json

from hpcflow.branching import running
from hpcflow.branching.members import INIT
from hpcflow.branching.mistakes import Mistake, blame
from hpcflow.branching.nodes import Node
from hpcflow.branching.payloads import BRANCH, RETURN, YIELDED, Call, Failure, Gathering
from hpcflow.branching.plain import plain
from hpcflow.branching.references import brief, follow
from hpcflow.branching.seeds import Seed, checked_name, clashes, sealed
from hpcflow.branching.targets import check_role, find_target
from hpcflow.branching.workflows import is_workflow, not_a_workflow
from hpcflow.graph.context import Context
from hpcflow.graph.outcomes import Outcome
from hpcflow.graph.values import Value
from hpcflow.pytask.importing import open_code
from hpcflow.pytask.pickling import Unsendable, pack, unpack
from hpcflow.pytask.run_task import run_isolated
from hpcflow.util.errors import InputError, did_you_mean

MAX_YIELDS = 1_000_000
_decode_call = json.Decoder(Call).decode


def _entry(run: Callable[[Context, Call], None]) -> Callable[[Context], Outcome | None]:
    @wraps(run)
    def entry(ctx: Context) -> Outcome | None:
        open_code(ctx.root)
        spec = _decode_call(ctx.group.payload)
        running.current = ctx
        try:
            return run_isolated(lambda: run(ctx, spec))
        except InputError as error:
            problems = blame(error, spec.subject, ctx.group.origin)
            return Outcome("error", 1, "\n".join(map(str, problems)), then="fail")
        finally:
            running.current = None

    return entry


@_entry
def call(ctx: Context, spec: Call) -> None:
    result = _invoke(ctx, spec, as_generator=False)
    if ctx.rank:
        return
    ctx.output(RETURN, _packed(ctx, result))
    if spec.choice:
        ctx.output(BRANCH, _decision(result, *unpack(ctx.root, spec.choice)))


@_entry
def generate(ctx: Context, spec: Call) -> None:
    pairs = islice(_invoke(ctx, spec, as_generator=True) or (), MAX_YIELDS + 1)
    seeds = [sealed(ctx.root, _seed(pair)) for pair in pairs]
    if len(seeds) > MAX_YIELDS:
        raise Mistake(f"it yields more than {MAX_YIELDS:,} times.", "Give each task a batch of the items.")
    for first, second in clashes([INIT, *spec.reserved, *(seed.name for seed in seeds)]):
        cause = f"it yields {second!r}, which would be in the folder of {first!r}."
        if first == second:
            taken = first in (INIT, *spec.reserved)
            cause = f"it yields the name {first!r}" + (
                ", which is the generator's own." if taken else " twice."
            )
        raise Mistake(cause, "Give everything that it yields a name of its own.")
    try:
        ctx.output(YIELDED, pack(ctx.root, seeds))
    except Unsendable as error:
        raise Mistake(f"what it yields cannot be sent: {error}.") from None
    ctx.output(RETURN, pack(ctx.root, None))


def gather(ctx: Context) -> None:
    open_code(ctx.root)
    prefix = json.decode(ctx.group.payload, type=Gathering).prefix
    tasks = (need.producer for need in ctx.group.needs if not need.control)
    outputs = {task.removeprefix(prefix): _output_of(ctx, task) for task in tasks}
    ctx.output(RETURN, _packed(ctx, outputs))


def fail(ctx: Context) -> Outcome:
    return Outcome("error", 1, json.decode(ctx.group.payload, type=Failure).message, then="fail")


def _invoke(ctx: Context, spec: Call, as_generator: bool) -> Any:
    named = find_target(spec.target) if spec.function is None else None
    values: list[Any] = []
    for operand in spec.operands:
        if operand.value is None:
            values.append(_output_of(ctx, operand.task))
            continue
        parts = [values[position] for position in operand.parts]
        value = unpack(ctx.root, operand.value, lambda key, parts=parts: parts[int(key[1])])  # type: ignore[misc]
        values.append(value if operand.base is None else _follow(values[operand.base], value, operand.text))
    function: Any = named if spec.function is None else values[spec.function]
    check_role(function, spec.target, as_generator)
    ctx.enter()
    return function(**{key: values[position] for key, position in spec.arguments.items()})


def _output_of(ctx: Context, task: str) -> object:
    value = ctx.values[task, RETURN]
    assert isinstance(value, Value)
    return unpack(ctx.root, value)


def _follow(value: Any, steps: Any, text: str) -> Any:
    for step in steps:
        try:
            value = follow(value, step)
        except (LookupError, AttributeError, TypeError) as error:
            kind, operand = step
            if kind == "call":
                raise
            fix = ""
            if isinstance(value, dict):
                keys = [key for key in value if isinstance(key, str)]
                fix = did_you_mean(str(operand), keys, f"The keys are {brief(list(value))}.")
                if str(operand) in value:
                    fix = f"Write [{str(operand)!r}]: it is a dict, and its keys are strings."
            raise Mistake(f"{text} cannot be read: {type(error).__name__}: {error}", fix) from None
    return value


def _packed(ctx: Context, result: object) -> Value:
    try:
        return pack(ctx.root, plain(result, ctx.folder), listed=True)
    except Unsendable as error:
        raise Mistake(
            f"its result cannot be stored: {error}.", "Return data that pickle can store."
        ) from None


def _decision(result: object, routes: dict[Any, str | None], by_truth: bool) -> Value:
    """A result that leads nowhere is still a result: the control flow fails, and the task does not."""
    try:
        return Value(json=Raw(json.encode(routes[bool(result) if by_truth else result])))
    except (KeyError, TypeError, ValueError) as error:
        cause = f"its result {brief(result)} is not among the keys of its @tb._if."
        fix = f"The keys are: {', '.join(map(repr, routes))}."
        if by_truth:
            cause, fix = f"its result {brief(result)} is neither true nor false: {error}", "Return a bool."
        return Value(json.encode([cause, fix]))


def _seed(pair: Any) -> Seed:
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise Mistake(f"it yields {brief(pair)}, not a pair.", "Write `yield name, workflow_or_node`.")
    name, item = checked_name(pair[0]), pair[1]
    if not (isinstance(item, Node) or is_workflow(item)):
        cause = f"it yields {brief(item)} as {name!r}, which is neither a node nor a workflow."
        raise Mistake(cause, not_a_workflow(item))
    return Seed(name, item)
