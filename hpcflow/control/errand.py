"""Starting, continuing or ending a run from a process that must stay as it is, such as a notebook's.

Loading a workflow replaces `__main__`, and a head forks and takes signals. So a new process does it.
"""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from hpcflow.util.errors import HpcflowError, InputError
from hpcflow.views.console import say

if TYPE_CHECKING:
    from hpcflow.steps.bundle import Bundle

_ERROR_FOLLOWS = b"\0hpcflow error\0"


def send(errand: Callable[[], object], bundle: Bundle | None = None) -> str:
    """Return its stdout. Its stderr is passed on, and its error is raised here."""
    import subprocess
    import tempfile

    env = dict(os.environ)
    if "inline" in env.get("MPLBACKEND", ""):  # Jupyter's, which a task's own matplotlib may lack
        del env["MPLBACKEND"]
    with tempfile.TemporaryFile() as order, tempfile.TemporaryFile() as out:
        pickle.dump((errand, bundle), order)
        order.seek(0)
        command = [sys.executable, "-m", __name__]
        with subprocess.Popen(command, stdin=order, stdout=out, stderr=subprocess.PIPE, env=env) as process:
            assert process.stderr
            for line in process.stderr:
                say(line.decode(errors="replace").rstrip("\n"))
        out.seek(0)
        printed, mark, error = out.read().partition(_ERROR_FOLLOWS)
    if mark:
        raise pickle.loads(error)
    if process.returncode:
        raise HpcflowError(f"hpcflow's own process ended with exit code {process.returncode}.")
    return os.fsdecode(printed)


def _main() -> None:
    if sys.path[0] == os.getcwd():
        del sys.path[0]  # only a workflow's own folder is searched, as on the nodes
    errand, bundle = pickle.load(sys.stdin.buffer)
    if bundle:
        from hpcflow.steps.launch import receive

        receive(bundle)
    sent = os.getpid()
    try:
        errand()
    except (HpcflowError, OSError) as error:
        if os.getpid() != sent:  # the head, for which nobody waits
            say(f"error: {error}")
        else:
            plain = InputError(*error.problems) if isinstance(error, InputError) else HpcflowError(str(error))
            sys.stdout.flush()
            sys.stdout.buffer.write(_ERROR_FOLLOWS + pickle.dumps(plain))
    sys.stdout.flush()
    os._exit(0)  # threads that the user's modules started must not keep it


if __name__ == "__main__":
    _main()
