"""Calling a function in a new Python process.

That keeps the caller safe from code that may hang, crash, start threads or replace `__main__`.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, TypeVar, cast

from hpcflow.util.errors import HpcflowError, InputError

T = TypeVar("T")

# The working directory is taken off the path first: it may hold files with the names of modules.
_START = (
    "import sys; sys.path = sys.argv[2:] or [path for path in sys.path if path]; "
    "from hpcflow.util.child_python import serve; serve(int(sys.argv[1]))"
)


class ChildDied(HpcflowError):
    """The process ended without a result."""

    def __init__(self, status: int) -> None:
        super().__init__(f"its process ended with {status}")
        self.status = status


def call_in_subprocess(
    call: Callable[[], T],
    *,
    env: Mapping[str, str] | None = None,
    path: Sequence[str] = (),
    options: Sequence[str] = (),
    stdout: IO[bytes] | int | None = None,
    stderr: IO[bytes] | int | None = None,
    meanwhile: Callable[[subprocess.Popen[bytes]], None] | None = None,
    timeout: float | None = None,
    join_threads: bool = True,
) -> T:
    """Return what `call()` returns in a new process. Both must be picklable.

    `path` replaces its `sys.path`, and `options` are for the interpreter. `meanwhile` may read its pipes.
    Without `join_threads`, it exits at once after the call, whatever threads that has started.
    An HpcflowError that `call` raises is raised here. Otherwise this raises ChildDied, or TimeoutError.
    """
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as reply:
        pickle.dump((call, join_threads), request)
        request.seek(0)
        argv = [sys.executable, *options, "-c", _START, str(reply.fileno()), *filter(None, path)]
        with subprocess.Popen(
            argv, stdin=request, stdout=stdout, stderr=stderr, pass_fds=[reply.fileno()], env=env
        ) as process:
            if meanwhile:
                meanwhile(process)
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                process.kill()
                raise TimeoutError from None
        reply.seek(0)
        answer = reply.read()
    if not answer:
        raise ChildDied(process.returncode)
    result, error = pickle.loads(answer)
    if error:
        raise error
    return cast(T, result)


def serve(reply: int) -> None:
    """The new process's side: make the call that is on stdin, and write its result to `reply`."""
    os.set_inheritable(reply, False)
    del sys.argv[1:]  # the user's code may parse its arguments
    (call, join_threads), pid = pickle.load(sys.stdin.buffer), os.getpid()
    answer: tuple[Any, HpcflowError | None]
    try:
        answer = call(), None
    except HpcflowError as error:
        if os.getpid() != pid:  # the call forked, and nobody waits for this child
            print(f"error: {error}", file=sys.stderr)
        # As its base class, since a subclass's constructor may not suit pickle.
        plain = InputError(*error.problems) if isinstance(error, InputError) else HpcflowError(str(error))
        answer = None, plain
    if os.getpid() == pid:
        with open(reply, "wb") as file:
            file.write(pickle.dumps(answer))
    if not join_threads:
        sys.stdout.flush()
        os._exit(0)
