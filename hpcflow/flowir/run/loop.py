"""The driver of a DoWhile."""

from __future__ import annotations

import msgspec

from hpcflow.flowir.groups import CONDITION, LOOP_LENGTH, LoopPayload, Place, groups_of
from hpcflow.flowir.results import record_loop
from hpcflow.graph.context import Context
from hpcflow.graph.outcomes import Outcome
from hpcflow.graph.values import END, Delivered, Key, Missing, Value


def drive_loop(ctx: Context) -> Outcome | None:
    """Add an iteration while the last one's condition is true. Then wait for all, and output their number."""
    loop = msgspec.json.decode(ctx.group.payload, type=LoopPayload)
    place = Place.of(ctx, loop.address)
    deciding = next(each.spec for each in loop.body if each.spec.condition)
    count = 1
    while True:
        answer = _value(ctx, (place.names + deciding.address(count - 1).name, CONDITION))
        if not isinstance(answer, Value) or answer.data != b"true":
            break
        ctx.create(group for prototype in loop.body for group in groups_of(prototype, count, place))
        count += 1
    ends = [(place.names + each.spec.address(n).name, END) for n in range(count) for each in loop.body]
    ctx.watch(ends)
    for end in [_value(ctx, key) for key in ends]:
        if isinstance(end, Missing) and end.state != "skipped":
            return Outcome(
                "error", error=f"the loop cannot end, since {end.task} did not finish.", then="fail"
            )
    if isinstance(answer, Missing):
        return Outcome(error=f"{answer.task} was shut down", then="skip")
    record_loop(place.root, loop.address.name, count)
    ctx.output(LOOP_LENGTH, Value(b"%d" % count))
    return None


def _value(ctx: Context, key: Key) -> Delivered:
    """Wait for a value, and return it."""
    while key not in ctx.values:
        ctx.wait([key])
    return ctx.values[key]
