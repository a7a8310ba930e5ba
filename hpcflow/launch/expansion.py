"""Expanding the paths and the command templates that users write. No shell reads them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from functools import lru_cache

from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import read_manifest
from hpcflow.site.model import PLACEHOLDER
from hpcflow.util.errors import InputError, Problem, did_you_mean


@lru_cache(maxsize=1)
def launch_folder(root: str) -> str:
    """Where the run was launched, or the instance if this host has no such folder."""
    folder = read_manifest(Layout(root)).request.cwd
    return folder if os.path.isdir(folder) else root


def expand_path(path: str, folder: str) -> str:
    """An absolute path, for one that may hold `~` and variables, or be relative to `folder`."""
    return os.path.normpath(os.path.join(folder, os.path.expandvars(os.path.expanduser(path))))


def expand_command(template: str, values: Mapping[str, object], what: str) -> list[str]:
    """Split a command into words, and fill in its {placeholders}. Messages call the command `what`.

    A placeholder for a list must stand alone, and becomes any number of words.
    """
    try:
        words = shlex.split(template)
    except ValueError as error:
        raise InputError(Problem(f"{what} cannot be read: {str(error).lower()}.", template)) from None
    filled: list[str] = []
    for word in words:
        for name in PLACEHOLDER.findall(word):
            if name not in values:
                fix = did_you_mean(name, values, f"Choose from: {', '.join(values) or 'nothing'}.")
                raise InputError(Problem(f"{what} has no placeholder {{{name}}}.", fix))
            if isinstance(values[name], list) and word != f"{{{name}}}":
                raise InputError(Problem(f"in {what}, {{{name}}} must be a word of its own.", template))
        whole = PLACEHOLDER.fullmatch(word)
        if whole and isinstance(many := values[whole[1]], list):
            filled += many
        else:
            filled.append(PLACEHOLDER.sub(lambda match: str(values[match[1]]), word))
    return filled
