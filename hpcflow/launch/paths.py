"""Paths and programs, as the user names them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import lru_cache

from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import read_manifest


@lru_cache(maxsize=1)
def launch_folder(root: str) -> str:
    """Where the run was launched, or the instance if this host has no such folder."""
    folder = read_manifest(Layout(root)).request.cwd
    return folder if os.path.isdir(folder) else root


def located(path: str, folder: str) -> str:
    return os.path.normpath(os.path.join(folder, os.path.expandvars(os.path.expanduser(path))))


def which(program: str, env: Mapping[str, str]) -> str:
    """A program's path, or nothing."""
    folders = [""] if "/" in program else env.get("PATH", os.defpath).split(":")
    paths = (os.path.join(folder, program) for folder in folders)
    return next((path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)), "")
