"""A component's environment, from its definition and the launcher's."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hpcflow.flowir.recipe import Recipe

SHELL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # used when PATH is unset
ALWAYS_SET = ("INSTANCE_DIR", "FLOW_EXPERIMENT_NAME", "FLOW_RUN_ID")
_INTERPRETER_NEEDS = ("PATH", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})", re.ASCII)


def expand(text: str, values: Mapping[str, str]) -> str:
    """Replace $NAME and ${NAME}. Unknown names stay as they are."""
    return _VARIABLE.sub(lambda match: values.get(match[1] or match[2], match[0]), text)


def environment_of(recipe: Recipe, root: str, launcher: Mapping[str, str]) -> dict[str, str]:
    built_in = {**recipe.constants, "INSTANCE_DIR": root}
    if recipe.command.environment is None:
        return {**launcher, **built_in}
    own = dict(recipe.command.environment)
    imported = {name: launcher[name] for name in own.pop("DEFAULTS", "").split(":") if name in launcher}
    # What `$NAME` means. Its own variables are looked up in the launcher only, so chains are not followed.
    meanings = {**launcher, **built_in, **{name: expand(text, launcher) for name, text in own.items()}}
    values = dict(imported)
    for name, text in own.items():
        itself = meanings[name]
        meanings[name] = imported.get(name, built_in.get(name, itself))
        values[name] = expand(text, meanings)
        meanings[name] = itself
    if recipe.command.interpreted:
        values = {name: launcher[name] for name in _INTERPRETER_NEEDS if name in launcher} | values
    return built_in | {name: value for name, value in values.items() if value}
