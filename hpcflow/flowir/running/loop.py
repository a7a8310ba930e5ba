"""The driver of a DoWhile."""

from __future__ import annotations

import msgspec

from hpcflow.flowir.groups import CONDITION, LOOP_LENGTH, Loop, Place, groups_of
from hpcflow.flowir.summary import record_loop
from hpcflow.graph.context import Context
from hpcflow.graph.outcomes import Outcome
from hpcflow.graph.values import END, Delivered, Key, Missing, Value


def iterate(ctx: Context) -> Outcome | None:
    loop = msgspec.json.decode(ctx.group.payload, type=Loop)
    place = Place.of(ctx, loop.own)
    deciding = next(each.recipe for each in loop.body if each.recipe.condition)
    count = 1
    while isinstance(
        answer := _value(ctx, (place.names + deciding.address(count - 1).name, CONDITION)), Value
    ) and (answer.data == b"true"):
        ctx.create(group for prototype in loop.body for group in groups_of(prototype, count, place))
        count += 1
    ends = [(place.names + each.recipe.address(n).name, END) for n in range(count) for each in loop.body]
    ctx.watch(ends)
    for end in [_value(ctx, key) for key in ends]:
        if isinstance(end, Missing) and end.state != "skipped":
            return Outcome(
                "error", error=f"the loop cannot end, since {end.task} did not finish.", then="fail"
            )
    if isinstance(answer, Missing):
        return Outcome(error=f"{answer.task} was shut down", then="skip")
    record_loop(place.root, loop.own.name, count)
    ctx.output(LOOP_LENGTH, Value(b"%d" % count))
    return None


def _value(ctx: Context, key: Key) -> Delivered:
    while key not in ctx.values:
        ctx.wait([key])
    return ctx.values[key]
