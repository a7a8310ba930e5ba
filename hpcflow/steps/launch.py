"""Finding a workflow's root step and inputs: in a script, or sent as Python objects from a notebook."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hpcflow.graph.front_end import Request
from hpcflow.pytask.importing import EndOfScript, UserCode, activate, active_code
from hpcflow.pytask.pickling import unpickle
from hpcflow.pytask.sources import read_sources
from hpcflow.steps.bundle import Bundle, bundle_up, saved_bundle
from hpcflow.steps.step import Step
from hpcflow.util.errors import InputError, Problem

_launched: type[Step] | None = None  # the root step, while `Automation.run` runs in this process
_received: Bundle | None = None


@contextmanager
def launching(step: type[Step]) -> Iterator[None]:
    """The context of `Automation.run`. If hpcflow is only importing the script, it ends that import."""
    global _launched
    if (code := active_code()) and code.importing:
        code.launched = step
        raise EndOfScript
    _launched = step
    try:
        yield
    finally:
        _launched = None


def receive(bundle: Bundle) -> None:
    """Have the workflow that this process loads take its step or inputs from another process."""
    global _received
    _received = bundle


def bundle_for(request: Request) -> Bundle:
    """What a request was given as Python objects, with what an earlier launch was given on an update."""
    if _launched and not request.source:
        return bundle_up(_launched, {})
    bundle = _received or Bundle()
    return bundle.after(saved_bundle(request.updated)) if request.updated else bundle


def find_root(request: Request, bundle: Bundle) -> tuple[type[Step], UserCode]:
    """The root step's class, and the user's code, which is now importable in this process."""
    if not request.source:
        code = activate(bundle.sources(request.cwd))
        with code.loading("the root step"):
            found = _launched or unpickle(bundle.step)
        return found, code
    if _launched:
        main = sys.modules["__main__"]
        sources = read_sources(request.source, request.cwd, package=main.__package__ or "")
        return _launched, activate(sources, main)
    code = activate(read_sources(request.source, request.cwd, modules=bundle.modules))
    script = code.run_script()
    if not code.launched and any(b"Automation" in text for text in code.sources.files.values()):
        code.run_guard()
    found = code.launched or getattr(script, "Main", None)
    if not (isinstance(found, type) and issubclass(found, Step)):
        fix = "End it with Automation(Main).run(), or define workflow(runner) for a branching workflow."
        raise InputError(Problem("has no root step.", fix, request.source))
    return found, code
