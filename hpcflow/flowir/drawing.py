"""A package as a diagram: a figure for each component, and a box for each loop."""

from __future__ import annotations

import os
from collections.abc import Sequence

import msgspec

from hpcflow.flowir.groups import Order
from hpcflow.flowir.recipe import Recipe, address, counters_of
from hpcflow.graph.diagram import Arrow, Box, Diagram, Spot
from hpcflow.graph.front_end import Workflow
from hpcflow.graph.model import Group


def sketch(workflow: Workflow) -> Diagram:
    return trace(workflow.outline())


def trace(groups: Sequence[Group]) -> Diagram:
    diagram = Diagram()
    recipes: dict[Spot, Recipe] = {}
    for group in groups:
        if group.spawns and not group.hidden:
            recipe = msgspec.json.decode(group.payload, type=Order).recipe
            spot = _spot(recipe.loop, recipe.stage, recipe.name)
            figure = diagram.add(spot, group)
            if recipes.setdefault(spot, recipe) is recipe:
                figure.kind = "condition" if recipe.condition else "task"
                figure.lines = [os.path.basename(recipe.command.split(counters_of(0, 0))[0])]
    # References say more than needs do: an observer has no need of what it watches.
    for spot, recipe in recipes.items():
        references = recipe.command.references
        for reference in (*references, *(each.later for each in references if each.later)):
            source = _spot(reference.loop, reference.stage, reference.producer)
            if source in recipes:
                backward = reference.iteration == "previous"
                label = "next turn" if backward else "watched" * reference.watched
                diagram.arrows[Arrow(source, spot, label=label, backward=backward)] = None
        if recipe.condition:
            first = next(other for other in recipes if other.boxes == spot.boxes)
            diagram.arrows[Arrow(spot, first, control=True, label="while true", backward=True)] = None
    return diagram


def _spot(loop: str, stage: int, name: str) -> Spot:
    return Spot((Box("loop", loop.partition("@")[0]),) if loop else (), address(stage, name).name)
