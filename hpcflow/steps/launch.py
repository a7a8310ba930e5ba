"""Finds a workflow's root step, whether Python or `hpcflow submit` was given the script."""

from __future__ import annotations

import sys

from hpcflow.errors import InputError, Problem
from hpcflow.graph.front_end import Request
from hpcflow.steps.step import Step
from hpcflow.usercode.importing import EndOfScript, activate, active_code
from hpcflow.usercode.sources import Sources, read_sources

_root: type[Step] | None = None


def choose_root(step: type[Step]) -> None:
    """What `Automation.run` does first. If hpcflow is only importing the script, that ends it."""
    global _root
    _root = step
    if (code := active_code()) and code.importing:
        raise EndOfScript


def find_root(request: Request) -> tuple[type[Step], Sources]:
    global _root
    if _root:
        main = sys.modules["__main__"]
        sources = read_sources(request.source, request.cwd, package=main.__package__ or "")
        activate(sources, main if request.source else None)
        step, _root = _root, None
        return step, sources
    sources = read_sources(request.source, request.cwd)
    code = activate(sources)
    script = code.run_script()
    if not _root and any(b"Automation" in text for text in sources.files.values()):
        code.run_guard()
    found, _root = _root or getattr(script, "Main", None), None
    if not (isinstance(found, type) and issubclass(found, Step)):
        fix = "End it with Automation(Main).run(), or define workflow(runner) for a branching workflow."
        raise InputError(Problem("has no root step.", fix, request.source))
    return found, sources
