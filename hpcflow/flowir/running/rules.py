"""Exit reasons, and what a package makes of them: a restart, a shutdown or a failure."""

from __future__ import annotations

import os
from contextlib import suppress

from msgspec.structs import replace

from hpcflow.flowir.recipe import Recipe
from hpcflow.graph.context import STDERR, STDOUT, Context
from hpcflow.graph.outcomes import Outcome

DEFAULT_RESTARTS = 3
_EXIT_REASONS = {
    "ok": "Success",
    "error": "KnownIssue",
    "killed": "Killed",
    "memory": "Killed",
    "interrupted": "Cancelled",
    "time": "ResourceExhausted",
    "signal": "UnknownIssue",
}


def judge(ctx: Context, recipe: Recipe, root: str, outcome: Outcome) -> Outcome:
    rules, reason = recipe.rules, _EXIT_REASONS.get(outcome.reason)
    limit = DEFAULT_RESTARTS if rules.max_restarts is None else rules.max_restarts
    if reason in rules.restart_on and (limit < 0 or ctx.restarts < limit):
        restarts = reason == "ResourceExhausted"
        if rules.hook:
            from hpcflow.flowir.running.hooks import wants_restart

            restarts = wants_restart(ctx, recipe, root, str(reason), outcome.exit_code)
        if restarts:
            for stream in (STDOUT, STDERR):
                with suppress(FileNotFoundError):
                    os.replace(stream, f"{stream}{ctx.restarts + 1}")
            return replace(outcome, then="restart")
    if reason in rules.shutdown_on and reason != "Success":
        return replace(outcome, then="skip")
    if outcome.reason == "time" and (rules.hook or rules.max_restarts is not None):
        return replace(outcome, then="fail")  # the package has said how often it may run
    return outcome
