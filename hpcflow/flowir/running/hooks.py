"""Calls a package's Python hooks, each in a process of its own and with a time limit."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from hpcflow.flowir.recipe import Recipe
from hpcflow.flowir.summary import leave_note
from hpcflow.graph.context import STDERR, Context
from hpcflow.util.errors import HpcflowError
from hpcflow.util.units import format_time, parse_time

TIMEOUT_VARIABLE = "HPCFLOW_HOOK_TIMEOUT"
RESTART_LOG = "restart-hook.log"


def call(ctx: Context, root: str, log: str, what: str, function: str, **arguments: Any) -> Any:
    """Call `module:function` of this package in a new process, whose output is added to the file `log`."""
    try:
        timeout = parse_time(ctx.environ.get(TIMEOUT_VARIABLE, "10m"))
    except ValueError as error:
        raise HpcflowError(f"{TIMEOUT_VARIABLE}: {error}.") from None
    with open(log, "ab") as output, tempfile.TemporaryFile() as reply:
        request = {"path": sys.path, "root": root, "function": function, "arguments": arguments}
        try:
            done = subprocess.run(
                [sys.executable, "-B", "-u", "-c", _START, str(reply.fileno())],
                input=json.dumps(request).encode(),
                stdout=output,
                stderr=output,
                pass_fds=[reply.fileno()],
                env={**ctx.environ, "INSTANCE_DIR": root},
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            fix = f"Set {TIMEOUT_VARIABLE}, like 1h, if it needs longer."
            raise HpcflowError(f"{what} did not return within {format_time(timeout)}.\n{fix}") from None
        reply.seek(0)
        answer = json.loads(reply.read() or "{}")
    if not os.path.getsize(log):
        os.unlink(log)
    if "value" not in answer:
        raise HpcflowError(
            f"{what} failed: {answer.get('error', f'its process ended with {done.returncode}')}"
        )
    return answer["value"]


# The task's folder must not be on the path: it may hold files with the names of modules.
_START = (
    "import sys; del sys.path[0]; import json; request = json.load(sys.stdin); sys.path = request['path']; "
    "from hpcflow.flowir.running.hook_host import serve; serve(request, int(sys.argv[1]))"
)


def wants_restart(ctx: Context, recipe: Recipe, root: str, reason: str, exit_code: int | None) -> bool:
    try:
        answer: bool = call(
            ctx,
            root,
            RESTART_LOG,
            f"hooks/{recipe.rules.hook}",
            "hook_host:restart",
            file=recipe.rules.hook,
            workingDirectory=ctx.folder,
            restarts=ctx.restarts + 1,
            componentName=os.path.basename(ctx.folder),
            exitReason=reason,
            exitCode=exit_code,
        )
    except HpcflowError as error:
        leave_note(root, ctx.name, f"{ctx.name} was not restarted: {error}")
        return False
    return answer


def call_logged(ctx: Context, root: str, what: str, function: str, **arguments: Any) -> Any:
    """For a task that does nothing else: the hook's output is the task's."""
    ctx.enter()
    return call(ctx, root, STDERR, what, function, **arguments)
