"""The two tasks of a package's interface."""

from __future__ import annotations

import msgspec

from hpcflow.flowir.groups import Place
from hpcflow.flowir.running.hooks import call_logged
from hpcflow.flowir.summary import Interface
from hpcflow.graph.context import Context


def read_input_ids(ctx: Context) -> None:
    _call(ctx, "reading the interface's input ids", "write_input_ids")


def read_properties(ctx: Context) -> None:
    _call(ctx, "reading the interface's properties", "write_properties")


def _call(ctx: Context, what: str, function: str) -> None:
    root = Place.of(ctx, msgspec.json.decode(ctx.group.payload, type=Interface).own).root
    call_logged(ctx, root, what, f"tables:{function}", payload=bytes(ctx.group.payload).decode())
