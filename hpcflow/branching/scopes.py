"""The state of an evaluation: each workflow in the run, and its visits to branches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from hpcflow.branching.cells import Cell
from hpcflow.branching.structure import Branch
from hpcflow.branching.terms import Term
from hpcflow.branching.workflows import structure_of

Gate = tuple[str, ...]  # the tasks that must succeed first: the latest condition or jumps


class Stopped(Exception):
    """What is awaited will not come, because of a failure that is reported where it happened."""

    def __init__(self, culprit: str) -> None:
        self.culprit = culprit  # a task that has failed or been cancelled


class Viewpoint(NamedTuple):
    """From where a reference is looked up."""

    visit: Visit | None = None  # None for a seed's arguments
    member: str = ""
    in_phi: bool = False
    siblings: Mapping[int, Scope] = {}  # the workflows among the same seeds, by the id of their instance


class Scope:
    """One workflow in the run."""

    flow: Cell[Gate]  # the end of its control flow, with the gate of the last visit

    def __init__(self, name: str, instance: object, given_at: Viewpoint, depth: int) -> None:
        self.name = name
        self.prefix = f"{name}/" if name else ""
        self.instance = instance
        self.structure = structure_of(instance)
        self.given_at = given_at  # where its variables were given
        self.depth = depth
        self.variables: dict[str, Cell[Place]] = {}
        self.visits: list[Visit] = []
        self.arrivals: dict[str, Cell[None]] = {}  # for those who wait until a branch is reached
        self.contents: Cell[Contents] | None = None

    @property
    def latest(self) -> Mapping[str, Visit]:
        return self.visits[-1].latest if self.visits else {}


class Visit:
    """One visit to a branch. It keeps what was the latest visit to each, however far control moves on."""

    __slots__ = ("branch", "came_from", "gate", "latest", "members", "number", "previous", "scope")

    def __init__(self, scope: Scope, branch: Branch, gate: Gate) -> None:
        self.scope = scope
        self.branch = branch
        self.gate = gate
        self.came_from: Branch | None = scope.visits[-1].branch if scope.visits else None
        self.previous = scope.latest.get(branch.name)
        self.number: int = self.previous.number + 1 if self.previous else 1
        self.latest: dict[str, Visit] = {**scope.latest, branch.name: self}
        self.members: dict[str, Cell[Place]] = {}

    def name_of(self, member: str) -> str:
        return f"{self.scope.prefix}{member}" + (f"-{self.number:03}" if self.branch.loop else "")


class Fan:
    """One generator in the run."""

    contents: Cell[Contents]  # of all that it yields

    def __init__(self, name: str) -> None:
        self.name = name
        self.results: dict[str, Cell[Term]] = {}


class Contents(NamedTuple):
    """The names of all tasks within a workflow or generator, once it has stopped growing."""

    tasks: list[str]
    machinery: list[str]  # the `init` and results of generators


Place = Term | Scope | Fan  # what a reference can lead to
