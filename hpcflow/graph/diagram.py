"""A picture of a workflow, before it is laid out."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct, field

from hpcflow.graph.front_end import Workflow
from hpcflow.graph.model import Group


class Box(NamedTuple):
    kind: Literal["workflow", "branch", "loop"]
    label: str


class Spot(NamedTuple):
    """A figure's identity. Groups on one spot are drawn as one."""

    boxes: tuple[Box, ...]  # the outermost first
    label: str


class Figure(Struct):
    kind: Literal["task", "condition", "variable", "end"] = "task"
    lines: Sequence[str] = ()  # below its label
    groups: list[Group] = field(default_factory=list)
    counts: list[int] | None = None  # of its tasks in each state


class Arrow(NamedTuple):
    source: Spot
    target: Spot
    control: bool = False
    label: str = ""
    # If an end is at one of the boxes around its figure: that box's place in `boxes`.
    source_box: int | None = None
    target_box: int | None = None
    backward: bool = False  # against the flow, as to a loop's next turn


class Diagram(Struct):
    figures: dict[Spot, Figure] = field(default_factory=dict)
    arrows: dict[Arrow, None] = field(default_factory=dict)  # an ordered set

    def add(self, spot: Spot, group: Group) -> Figure:
        figure = self.figures.get(spot) or self.figures.setdefault(spot, Figure())
        figure.groups.append(group)
        return figure

    def join(self, groups: Iterable[Group], is_backward: Callable[[str, str], bool] | None = None) -> None:
        """Draw an arrow for each need, passing through the groups that have no figure.

        `is_backward` is given the names of a producer and its consumer.
        """
        by_name = {group.name: group for group in groups}
        spots = list(self.figures)
        drawn = {group.name: at for at, figure in enumerate(self.figures.values()) for group in figure.groups}
        for target, figure in self.figures.items():
            examples = {
                (drawn[producer], control): (producer, group.name)
                for group in figure.groups
                if group.needs
                for producer, control in _drawn_needs(group, by_name, drawn)
            }
            for (at, control), names in examples.items():
                backward = bool(is_backward and is_backward(*names))
                self.arrows[Arrow(spots[at], target, control, backward=backward)] = None


def _drawn_needs(
    group: Group, by_name: Mapping[str, Group], drawn: Container[str]
) -> Iterator[tuple[str, bool]]:
    pending, seen = [(need.producer, need.control) for need in group.needs], set()
    for name, control in pending:
        if name in drawn:
            yield name, control
        elif name in by_name and name not in seen:
            seen.add(name)
            pending += ((need.producer, control or need.control) for need in by_name[name].needs)


class Drawing(Protocol):
    """The module `hpcflow.<name>.drawing`, of a front end whose workflows have boxes of their own."""

    def sketch(self, workflow: Workflow) -> Diagram:
        """All that may run."""

    def trace(self, groups: Sequence[Group]) -> Diagram:
        """The groups of a run, in order of creation. Runs no user code."""
