"""A component's environment variables, and the search for its program on their PATH."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from hpcflow.flowir.model import ComponentSpec

SHELL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # used when PATH is unset
ALWAYS_SET = ("INSTANCE_DIR", "FLOW_EXPERIMENT_NAME", "FLOW_RUN_ID")
_INTERPRETER_NEEDS = ("PATH", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})", re.ASCII)
TOO_LONG_FIX = (
    "Use a :link reference instead of passing every replica: it puts a link to each replica's folder in the "
    "working directory, and the program can list them there."
)


def expand_variables(text: str, values: Mapping[str, str]) -> str:
    """Replace $NAME and ${NAME}. Unknown names stay as they are."""
    return _VARIABLE.sub(lambda match: values.get(match[1] or match[2], match[0]), text)


def environment_of(spec: ComponentSpec, root: str, launch_env: Mapping[str, str]) -> dict[str, str]:
    """A task's variables, from its component's definition and the environment of the run's launch."""
    built_in = {**spec.constants, "INSTANCE_DIR": root}
    if spec.command.environment is None:
        return {**launch_env, **built_in}
    own = dict(spec.command.environment)
    imported = {name: launch_env[name] for name in own.pop("DEFAULTS", "").split(":") if name in launch_env}
    # What `$NAME` means. Within these meanings only `launch_env` is expanded, so chains are not followed.
    meanings = {
        **launch_env,
        **built_in,
        **{name: expand_variables(text, launch_env) for name, text in own.items()},
    }
    values = dict(imported)
    for name, text in own.items():
        # In its own definition, as in PATH: bin:$PATH, a name means the imported or built-in value.
        itself = meanings[name]
        meanings[name] = imported.get(name, built_in.get(name, itself))
        values[name] = expand_variables(text, meanings)
        meanings[name] = itself
    if spec.command.interpreted:
        values = {name: launch_env[name] for name in _INTERPRETER_NEEDS if name in launch_env} | values
    return built_in | {name: value for name, value in values.items() if value}


def program_paths(executable: str, environment: Mapping[str, str], root: str) -> list[str]:
    """The paths to try for an executable, in order.

    A relative path starts at the instance, `root`. Relative folders on the PATH are ignored.
    """
    executable = expand_variables(executable, environment)
    if "/" in executable:
        return [os.path.join(root, executable)]
    folders = environment.get("PATH", SHELL_PATH).split(":")
    return [os.path.join(folder, executable) for folder in folders if folder.startswith("/")]


def _first_line(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(256)
    except PermissionError:  # a program may be executable and not readable
        return b""


def why_not_runnable(path: str) -> tuple[str, str] | None:
    """Why a file cannot run, and the fix."""
    if not os.access(path, os.X_OK):
        return f"{path} is not executable.", f"Run: chmod +x {path}"
    line = _first_line(path)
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
