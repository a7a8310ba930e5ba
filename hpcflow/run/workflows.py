"""Loading a workflow with the right front end, and checking it against the site."""

from __future__ import annotations

import os
import re

from hpcflow.errors import InputError, Problem, did_you_mean
from hpcflow.graph.front_end import Request, Workflow
from hpcflow.graph.resources import Resources
from hpcflow.site.model import Site
from hpcflow.site.placement import place, tailor


def front_end_for(request: Request) -> str:
    path = os.path.join(request.cwd, request.source)
    if not os.path.exists(path):
        folder, name = os.path.split(path.rstrip("/"))
        fix = did_you_mean(name, os.listdir(folder) if os.path.isdir(folder) else ())
        raise InputError(Problem(f"there is no workflow {request.source}.", fix))
    if not (path.endswith(".py") and os.path.isfile(path)):
        return "flowir"
    with open(path, "rb") as file:
        return (
            "branching"
            if re.search(rb"^(\xef\xbb\xbf)?def\s+workflow\s*\(", file.read(), re.MULTILINE)
            else "steps"
        )


def check_workflow(workflow: Workflow, site: Site) -> None:
    """Refuse, all at once, what is missing and what can never run at this site."""
    problems: list[Problem] = []
    try:
        workflow.check()
    except InputError as error:
        problems += error.problems
    seen: set[Resources] = set()
    for group in workflow.outline():
        resources = tailor(site, group.name, group.resources)
        if resources not in seen and not resources.local and site.backend != "fork":
            seen.add(resources)
            try:
                place(site, resources)
            except InputError as error:
                problems += (
                    Problem(f"{group.name}: {p.cause}", p.fix, group.origin or p.where)
                    for p in error.problems
                )
    if problems:
        raise InputError(*problems)
