"""Running a task's user code in a worker that other tasks will use after it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from hpcflow.graph.outcomes import Outcome
from hpcflow.instance.files import DISK_FULL
from hpcflow.pytask.importing import user_traceback
from hpcflow.util.errors import HpcflowError


def run_isolated(work: Callable[[], Outcome | None]) -> Outcome | None:
    """Call `work`, and undo its changes to the environment and the standard streams.

    An exception of the user's becomes an outcome with their traceback. An HpcflowError is passed on.
    """
    streams = sys.stdin, sys.stdout, sys.stderr
    variables = os.environ._data  # type: ignore[attr-defined]  # a public copy costs more than a task
    before = variables.copy()
    try:
        return work()
    except HpcflowError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            return Outcome("disk", 1, user_traceback(error))
        return Outcome("memory" if isinstance(error, MemoryError) else "error", 1, user_traceback(error))
    finally:
        sys.stdin, sys.stdout, sys.stderr = streams
        if sys.stdout.closed:
            sys.stdout = open(1, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        if variables != before:
            os.environ.clear()
            os.environb.update(before)
