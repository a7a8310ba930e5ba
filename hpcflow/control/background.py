"""Keeping the head away from the user's process: in the background, or in a new Python process."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from hpcflow.instance.layout import Layout
from hpcflow.util.errors import HpcflowError
from hpcflow.util.processes import print_to
from hpcflow.views.console import say, show, shown_path

if TYPE_CHECKING:
    from subprocess import Popen

T = TypeVar("T")


def detach_from_terminal(layout: Layout) -> Callable[[], None] | None:
    """Fork a background process, which prints to the instance's console file.

    The child gets a function to call once it is the head. The parent waits for that call, and gets None.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    read_end, write_end = os.pipe()
    if os.fork():
        os.close(write_end)
        started = os.read(read_end, 1)
        os.close(read_end)
        if not started:
            raise HpcflowError(f"the head did not start. See {layout.console}")
        say(f"The run goes on in the background. Follow it with: hpcflow status {shown_path(layout.root)}")
        show(layout.root)
        return None
    os.close(read_end)
    os.setsid()
    print_to(layout.console)

    def tell_parent() -> None:
        os.write(write_end, b"!")
        os.close(write_end)

    return tell_parent


def call_isolated(call: Callable[[], T]) -> T:
    """Submit, resume or cancel a run in a new process, and return the result or raise the error here.

    Loading a workflow replaces `__main__`, and a head forks and handles signals, which a notebook or
    a user's program must be spared.
    """
    from subprocess import DEVNULL, PIPE

    from hpcflow.util.child_python import ChildDied, call_in_subprocess

    env = dict(os.environ)
    if "inline" in env.get("MPLBACKEND", ""):  # Jupyter's backend, which a task's matplotlib may lack
        del env["MPLBACKEND"]
    in_child = partial(_call_in_child, call)
    try:
        return call_in_subprocess(
            in_child, env=env, stdout=DEVNULL, stderr=PIPE, meanwhile=_relay_stderr, join_threads=False
        )
    except ChildDied as error:
        raise HpcflowError(f"hpcflow's own process ended with exit code {error.status}.") from None


def _relay_stderr(process: Popen[bytes]) -> None:
    """A notebook shows what is written to `sys.stderr`, but not what a child writes to descriptor 2."""
    assert process.stderr
    for line in process.stderr:
        say(line.decode(errors="replace").rstrip("\n"))


def _call_in_child(call: Callable[[], T]) -> T:
    try:
        return call()
    except OSError as error:
        raise HpcflowError(str(error)) from None
