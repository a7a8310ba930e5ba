"""The folder from which a run was launched."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def working_in(folder: str) -> Iterator[None]:
    """Code that describes a workflow sees the same files, whichever process runs it and when."""
    before = "/"
    with contextlib.suppress(OSError):
        before = os.getcwd()
    try:
        with contextlib.suppress(OSError):
            os.chdir(folder)
        yield
    finally:
        with contextlib.suppress(OSError):
            os.chdir(before)
