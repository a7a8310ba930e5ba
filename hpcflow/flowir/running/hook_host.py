"""The process in which a hook runs."""

from __future__ import annotations

import importlib
import json
import logging
import os
import sys
import traceback
from types import ModuleType
from typing import Any

from hpcflow.flowir.recipe import EXIT_REASONS
from hpcflow.util.errors import HpcflowError

_REFUSALS = ("RestartNotRequired", "RestartNotPossible", "HookFailed", "RestartConditionsNotMet")
_CONTEXTS = [f"RestartContext{name}" for name in (*_REFUSALS, "RestartPossible", "HookNotAvailable")]


def serve(request: dict[str, Any], reply: int) -> None:
    root = request["root"]
    module, function = request["function"].split(":")
    work = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    os.chdir(root)
    sys.path[:] = [root, *filter(None, sys.path), f"{root}/hooks"]
    _add_codes()
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    try:
        answer = json.dumps({"value": work(**request["arguments"])})
    except HpcflowError as error:
        answer = json.dumps({"error": str(error)})
    except Exception as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(root)
        ]
        print(
            "".join(traceback.format_list(frames)),
            f"{type(error).__name__}: {error}",
            sep="",
            file=sys.stderr,
        )
        answer = json.dumps({"error": f"{type(error).__name__}: {error}"})
    with open(reply, "w") as file:
        file.write(answer)


def _add_module(name: str) -> ModuleType:
    sys.modules[name] = module = ModuleType(name)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


def _add_codes() -> None:
    """The part of ST4SD that real hooks import."""
    _add_module("experiment").__path__ = []
    _add_module("experiment.model").__path__ = []
    vars(_add_module("experiment.model.codes")).update(
        exitReasons={name: name for name in EXIT_REASONS}, restartContexts={name: name for name in _CONTEXTS}
    )


def hook(file: str, name: str) -> Any:
    """A function of a file in hooks/, which may import its neighbours in any of the usual ways."""
    module = importlib.import_module(f"hooks.{file.removesuffix('.py')}")
    if not hasattr(module, name):
        raise HpcflowError(f"hooks/{file} defines no {name}.")
    return getattr(module, name)


def restart(file: str, **arguments: Any) -> bool:
    function = hook(file, "Restart")
    try:
        answer = function(log=logging.getLogger("hook"), **arguments)
    except OSError as error:  # ST4SD takes this to mean that there is no hook
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return True
    if isinstance(answer, str):
        return answer not in _CONTEXTS[: len(_REFUSALS)]
    return bool(answer) if type(answer).__name__ in ("bool", "bool_") else True  # numpy has its own


def stage_is_complete(stage: int, folder: str) -> bool:
    return bool(hook("status.py", "IsStageComplete")(stage, folder))
