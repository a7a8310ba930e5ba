"""Asks hooks/status.py, every few seconds, whether the current stage has done enough."""

from __future__ import annotations

import time

import msgspec

from hpcflow.flowir.groups import Place
from hpcflow.flowir.running.hooks import call_logged
from hpcflow.flowir.summary import StageWatch, leave_note
from hpcflow.graph.context import Context
from hpcflow.graph.values import END, Value
from hpcflow.util.errors import HpcflowError

INTERVAL = 5


def watch(ctx: Context) -> None:
    payload = msgspec.json.decode(ctx.group.payload, type=StageWatch)
    place = Place.of(ctx, payload.own)
    for stage, names in enumerate(payload.stages):
        ends = [(name, END) for name in names]
        ctx.watch(ends)
        due = time.monotonic() + INTERVAL
        while unfinished := [key for key in ends if key not in ctx.values]:
            if (left := due - time.monotonic()) > 0:
                ctx.wait(unfinished, left)
                continue
            folder = f"{place.root}/stages/stage{stage}"
            try:
                complete = call_logged(
                    ctx,
                    place.root,
                    "hooks/status.py",
                    "hook_host:stage_is_complete",
                    stage=stage,
                    folder=folder,
                )
            except HpcflowError as error:
                leave_note(place.root, ctx.name, f"stage {stage} ran to its end, since {error}")
                break
            if complete:
                ctx.output(f"stage{stage}", Value())
                for name, _ in unfinished:
                    ctx.cancel(name)
                break
            due = time.monotonic() + INTERVAL
