"""A workflow's classes as JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hpcflow.branching.members import REQUIRED, Member
from hpcflow.branching.references import brief
from hpcflow.branching.seeds import Seed
from hpcflow.branching.structure import Branch, Structure
from hpcflow.branching.survey import Sketch, Survey
from hpcflow.branching.workflows import arguments_of, structure_of


def plan_of(roots: Sequence[Seed], survey: Survey) -> dict[str, object]:
    labels: dict[Structure, str] = {}
    counts: dict[str, int] = {}
    for structure in survey.sketches:
        counts[structure.name] = count = counts.get(structure.name, 0) + 1
        labels[structure] = structure.name if count == 1 else f"{structure.name}#{count}"
    return {
        "roots": [
            {
                "subdirectory": name,
                "workflow": labels.get(structure_of(root)),
                "arguments": _texts(arguments_of(root)),
            }
            for name, root in roots
        ],
        "workflows": {
            labels[structure]: {
                "variables": {
                    name: None if variable.default is REQUIRED else brief(variable.default)
                    for name, variable in structure.variables.items()
                },
                "branches": {
                    name: _branch(branch, sketches, labels) for name, branch in structure.branches.items()
                },
            }
            for structure, sketches in survey.sketches.items()
        },
    }


def _branch(branch: Branch, sketches: Mapping[str, Sketch], labels: Mapping[Structure, str]) -> object:
    members = {member.name: _member(member, sketches[member.name], labels) for member in branch.members}
    return {"loop": branch.loop, "members": members}


def _member(member: Member[Any], sketch: Sketch, labels: Mapping[Structure, str]) -> object:
    entry = {
        "kind": member.kind,
        "target": sketch.node and sketch.node.label,
        "workflow": sketch.nested and labels.get(sketch.nested),
        "arguments": _texts(sketch.arguments),
        "uses": sorted({use.name for use in sketch.uses}),
        "fixedpoint": member.fixed_point,
        "jump": member.jump,
        "if": member.choice and {brief(result): target for result, target in member.choice.routes.items()},
        "results": member.results,
    }
    return {key: value for key, value in entry.items() if value}


def _texts(arguments: Mapping[str, object]) -> dict[str, str]:
    return {key: brief(given) for key, given in arguments.items()}
