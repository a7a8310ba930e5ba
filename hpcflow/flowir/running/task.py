"""The entry of every component's tasks."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import lru_cache

import msgspec

from hpcflow.flowir.environment import environment_of, expand
from hpcflow.flowir.groups import CONDITION, Order, Place
from hpcflow.flowir.programs import TOO_LONG_FIX, candidates
from hpcflow.flowir.recipe import Command, Reference
from hpcflow.flowir.running import command_line
from hpcflow.flowir.running.inputs import SHUT_DOWN, Inputs, read_text
from hpcflow.flowir.running.rules import judge
from hpcflow.flowir.text import render
from hpcflow.graph.context import STDERR, Context
from hpcflow.graph.outcomes import Outcome
from hpcflow.graph.values import Value
from hpcflow.shell.lexer import is_shell_word
from hpcflow.util.errors import HpcflowError

_ORDERS = msgspec.json.Decoder(Order)


@lru_cache(maxsize=32)
def _decoded(payload: bytes) -> Order:
    return _ORDERS.decode(payload)


def run(ctx: Context) -> Outcome:
    order = _decoded(bytes(ctx.group.payload))
    recipe, place = order.recipe, Place.of(ctx, order.own)
    inputs = Inputs(ctx, order, place, ctx.replica if order.periodic is None else order.periodic)
    if pruned := inputs.pruned_by_loop():
        return Outcome("ok", error=f"{pruned} was shut down", then="skip")
    ctx.enter()
    if recipe.repeat:
        from hpcflow.flowir.running.observer import run_once

        outcome = run_once(ctx, order, place, lambda staged: _execute(ctx, inputs, staged))
    else:
        outcome = judge(
            ctx, recipe, place.root, _execute(ctx, inputs, [] if ctx.in_place else inputs.references)
        )
    if recipe.loop and outcome.then == "skip":
        open(SHUT_DOWN, "wb").close()
    if recipe.condition and outcome.reason == "ok" and not outcome.then and order.periodic is None:
        ctx.output(CONDITION, Value(_answer(render(recipe.condition, inputs.counters))))
    return outcome


def _execute(ctx: Context, inputs: Inputs, staged: list[Reference]) -> Outcome:
    recipe, root = inputs.order.recipe, inputs.place.root
    command = recipe.command
    env = environment_of(recipe, root, ctx.environ)
    env["PWD"] = ctx.folder  # as a shell would set it
    executable, arguments = command.split(inputs.counters)
    program: str | None = None
    if not command.executable and is_shell_word(executable):
        arguments = render(command.arguments, inputs.counters)
    else:
        seen = ctx.environment_for(env) if ctx.resources.software else env
        program = _program(command, executable, seen, root, in_image=bool(ctx.resources.image))
    inputs.stage(staged)
    arguments, data = inputs.with_holes(arguments) if inputs.references else (arguments, [])
    if command.expands:
        seen = ctx.environment_for(env) if "$" in arguments or "`" in arguments else env
        arguments, data = command_line.expand(arguments, data, seen, root)
    if program and ctx.resources.ranks > 1:
        argv, launches = command_line.launching_shell(program, arguments, data, ctx.resources.image), True
    else:
        argv, launches = command_line.argv_of(program, arguments, data), False
    if data:
        command_line.check_size(argv)
    outcome = ctx.run(argv, env, launches)
    if data and outcome.exit_code in (2, 126) and _shell_found_it_too_long():
        return Outcome(
            "setup", outcome.exit_code, f"the arguments are too long for the kernel.\n{TOO_LONG_FIX}"
        )
    return outcome


def _program(command: Command, executable: str, env: Mapping[str, str], root: str, *, in_image: bool) -> str:
    name = expand(executable, env) if "$" in executable else executable
    if in_image and (name.startswith("/") or "/" not in name):
        return name  # the host's links and PATH say nothing of the image's
    if "/" in name:
        path = os.path.join(root, name)
    else:  # by its path, so that a shell does not take its own `echo` or `test` instead
        found = (
            path for path in candidates(name, env, root) if os.access(path, os.X_OK) and os.path.isfile(path)
        )
        path = next(found, name)
    return os.path.realpath(path) if command.resolves_path and "/" in path else path


def _shell_found_it_too_long() -> bool:
    with open(STDERR, "rb") as file:
        return b"Argument list too long" in file.read(1 << 16)


def _answer(file: str) -> bytes:
    text = read_text(file, saved=True).strip() if os.path.exists(file) else None
    if text is None or text.lower() not in ("true", "false"):
        found = "it was not written" if text is None else f"it holds {text[:80]!r}"
        raise HpcflowError(f"the loop's condition, {file}, must hold true or false, but {found}.")
    return text.lower().encode()
