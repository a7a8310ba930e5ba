"""Finding a component's executable, and saying why it cannot run."""

from __future__ import annotations

import os
from collections.abc import Mapping

from hpcflow.flowir.environment import SHELL_PATH, expand

TOO_LONG_FIX = (
    "Use a :link reference instead of passing every replica: it puts a link to each replica's folder in the "
    "working directory, and the program can list them there."
)


def candidates(executable: str, environment: Mapping[str, str], root: str) -> list[str]:
    executable = expand(executable, environment)
    if "/" in executable:
        return [os.path.join(root, executable)]
    folders = environment.get("PATH", SHELL_PATH).split(":")
    return [os.path.join(folder, executable) for folder in folders if folder.startswith("/")]


def first_line(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(256)
    except PermissionError:  # a program may be executable and not readable
        return b"\x7fELF"


def fault_of(path: str) -> tuple[str, str] | None:
    """Why a file cannot run, and the fix."""
    if not os.access(path, os.X_OK):
        return f"{path} is not executable.", f"Run: chmod +x {path}"
    line = first_line(path)
    if line.startswith(b"\xef\xbb\xbf#!"):
        return (
            f"{path} starts with a byte-order mark, which hides its #! line.",
            "Save it as UTF-8 without one.",
        )
    if line.startswith(b"#!") and line.endswith(b"\r\n"):
        return (
            f"{path} has Windows line endings (CRLF), which break its #! line.",
            f"Run: sed -i 's/\\r$//' {path}",
        )
    return None
