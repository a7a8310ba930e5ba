"""A diagram of workflow classes: all their variables, branches and subworkflows, visited or not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hpcflow.branching.members import ENTRY, INIT, REQUIRED, Member
from hpcflow.branching.references import brief
from hpcflow.branching.seeds import Seed
from hpcflow.branching.structure import Branch, Structure
from hpcflow.branching.survey import Sketch, Survey, Use
from hpcflow.branching.workflows import arguments_of, structure_of
from hpcflow.graph.diagram import Arrow, Box, Diagram, Figure, Spot

CROWDED = 200  # figures, past which a class that has been drawn is not drawn again
MAX_DEPTH = 30


class _Drawn(NamedTuple):
    """A variable, member or branch in the diagram."""

    spot: Spot  # its figure, or the first in its box
    box: int | None = None
    parts: Mapping[str, _Drawn] = {}  # what a reference can name in it


def sketch_classes(roots: Sequence[Seed], survey: Survey) -> Diagram:
    artist = _Artist(survey)
    for name, root in roots:
        structure = structure_of(root)
        box = Box("workflow", f"{name}: {structure.name}" if name else structure.name)
        artist.workflow(structure, (box,), arguments_of(root), (), ())
    return artist.diagram


class _Artist:
    def __init__(self, survey: Survey) -> None:
        self.diagram = Diagram()
        self._sketches = survey.sketches
        self._drawn: set[Structure] = set()

    def workflow(
        self,
        structure: Structure,
        boxes: tuple[Box, ...],
        arguments: Mapping[str, object],
        uses: Sequence[Use],
        around: tuple[Structure, ...],
    ) -> _Drawn:
        self._drawn.add(structure)
        sketches, parts = self._sketches[structure], {}
        for name, variable in structure.variables.items():
            value = arguments.get(name, variable.default)
            constant = value is not REQUIRED and all(use.argument != name for use in uses)
            parts[name] = self._figure(boxes, name, Figure("variable", [f"= {brief(value)}"] * constant))
        branches = {}
        for branch in _in_order_of_flow(structure):
            boxed = branch.loop or len(structure.branches) > 1
            inner = (*boxes, Box("loop" if branch.loop else "branch", branch.name)) if boxed else boxes
            for member in branch.members:
                parts[member.name] = self._member(member, sketches[member.name], inner, (*around, structure))
            branches[branch.name] = _Drawn(parts[branch.members[0].name].spot, len(inner) - 1)
        for member in structure.members.values():
            self._join_data(sketches[member.name], parts[member.name], parts)
            for label, target in _ways_out(member):
                source = parts[member.name]
                if target == member.branch:  # an arrow cannot end at the box that it starts in
                    end = self._figure(
                        source.spot.boxes[: len(boxes) + 1], f"({target} again)", Figure("end")
                    )
                else:
                    end = branches[target] if target else self._figure(boxes, "(end)", Figure("end"))
                self._arrow(source, end, True, label)
        return _Drawn(branches[ENTRY].spot, len(boxes) - 1, parts)

    def _member(
        self, member: Member[Any], sketch: Sketch, boxes: tuple[Box, ...], around: tuple[Structure, ...]
    ) -> _Drawn:
        if nested := sketch.nested:
            repeated = nested in around or (nested in self._drawn and len(self.diagram.figures) > CROWDED)
            if repeated or nested not in self._sketches or len(around) >= MAX_DEPTH:
                return self._figure(boxes, member.name, Figure("task", [f"the workflow {nested.name}"]))
            box = Box("workflow", f"{member.name}: {nested.name}")
            return self.workflow(nested, (*boxes, box), sketch.arguments, sketch.uses, around)
        call = [f"{sketch.node.label}({', '.join(sketch.arguments)})"] if sketch.node else []
        if member.kind != "generator":
            return self._figure(boxes, member.name, Figure("condition" if member.choice else "task", call))
        boxes = (*boxes, Box("workflow", f"{member.name}: a generator"))
        parts = {INIT: self._figure(boxes, INIT, Figure("task", call))}
        yielded = self._figure(boxes, "*", Figure("task", ["all that it yields"]))
        self._arrow(parts[INIT], yielded, True, "")
        for name, patterns in member.results.items():
            parts[name] = self._figure(boxes, name, Figure("task", [f"gathers {' '.join(patterns)}"]))
            self._arrow(yielded, parts[name], False, "")
        return _Drawn(parts[INIT].spot, len(boxes) - 1, parts)

    def _join_data(self, sketch: Sketch, consumer: _Drawn, parts: Mapping[str, _Drawn]) -> None:
        for use in sketch.uses:
            if source := parts.get(use.name):
                for kind, name in use.reference._steps_:
                    if kind != "attribute" or name not in source.parts:
                        break
                    source = source.parts[name]
                target = consumer.parts.get(use.argument if sketch.nested else INIT, consumer)
                label = (
                    "at first" if use.came_from == "default" else use.came_from and f"after {use.came_from}"
                )
                self._arrow(source, target, False, label)

    def _figure(self, boxes: tuple[Box, ...], label: str, figure: Figure) -> _Drawn:
        self.diagram.figures[spot := Spot(boxes, label)] = figure
        return _Drawn(spot)

    def _arrow(self, source: _Drawn, target: _Drawn, control: bool, label: str) -> None:
        self.diagram.arrows[Arrow(source.spot, target.spot, control, label, source.box, target.box)] = None


def _ways_out(member: Member[Any]) -> list[tuple[str, str | None]]:
    if member.choice:
        by_truth = member.choice.by_truth
        return [
            (brief(key).lower() if by_truth else brief(key), to) for key, to in member.choice.routes.items()
        ]
    return [("jump", member.jump)] if member.jump else []


def _in_order_of_flow(structure: Structure) -> list[Branch]:
    names = [ENTRY]
    for name in names:
        for member in structure.branches[name].exits:
            names += dict.fromkeys(to for _, to in _ways_out(member) if to and to not in names)
    return [structure.branches[name] for name in dict.fromkeys([*names, *structure.branches])]
