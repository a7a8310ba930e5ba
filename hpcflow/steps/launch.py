"""Finds a workflow's root step, whether Python or `hpcflow submit` was given the script."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hpcflow.errors import InputError, Problem
from hpcflow.graph.front_end import Request
from hpcflow.steps.step import Step
from hpcflow.usercode.importing import EndOfScript, activate, active_code
from hpcflow.usercode.sources import Sources, read_sources

_launched: type[Step] | None = None


@contextmanager
def launching(step: type[Step]) -> Iterator[None]:
    """Surrounds `Automation.run`. If hpcflow is only importing the script, that ends the import."""
    global _launched
    if (code := active_code()) and code.importing:
        code.launched = step
        raise EndOfScript
    _launched = step
    try:
        yield
    finally:
        _launched = None


def find_root(request: Request) -> tuple[type[Step], Sources]:
    if _launched:
        main = sys.modules["__main__"]
        sources = read_sources(request.source, request.cwd, package=main.__package__ or "")
        activate(sources, main if request.source else None)
        return _launched, sources
    sources = read_sources(request.source, request.cwd)
    code = activate(sources)
    script = code.run_script()
    if not code.launched and any(b"Automation" in text for text in sources.files.values()):
        code.run_guard()
    found = code.launched or getattr(script, "Main", None)
    if not (isinstance(found, type) and issubclass(found, Step)):
        fix = "End it with Automation(Main).run(), or define workflow(runner) for a branching workflow."
        raise InputError(Problem("has no root step.", fix, request.source))
    return found, sources
