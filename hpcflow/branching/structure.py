"""The shape of a workflow class, as far as its decorators give it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from hpcflow.branching.members import ENTRY, Attribute, Member, Variable
from hpcflow.util.errors import Problem, did_you_mean

MAX_VISITS = 1_000_000
MAX_ENDLESS_VISITS = 1_000


class Branch:
    def __init__(self, name: str, members: list[Member[Any]]) -> None:
        self.name = name
        self.members = members
        self.loop = members[0].loop
        self.exits = [member for member in members if member.jump or member.choice]
        self.jump = self.exits[0].jump if self.exits else None
        self.endless = False  # jumps alone lead back to it

    @property
    def max_visits(self) -> int:
        if not self.loop:
            return 1
        stated = (member.max_visits for member in self.members if member.max_visits)
        return min(stated, default=MAX_ENDLESS_VISITS if self.endless else MAX_VISITS)


class Structure:
    def __init__(self, name: str, origin: str, attributes: Mapping[str, Attribute[Any]]) -> None:
        self.name = name
        self.origin = origin
        self.variables = {key: each for key, each in attributes.items() if isinstance(each, Variable)}
        self.members = {key: each for key, each in attributes.items() if isinstance(each, Member)}
        members_of: dict[str, list[Member[Any]]] = {}
        for member in self.members.values():
            members_of.setdefault(member.branch, []).append(member)
        self.branches = {name: Branch(name, members) for name, members in members_of.items()}
        self._mark_endless_loops()

    def _mark_endless_loops(self) -> None:
        walked_from: dict[Branch, Branch] = {}
        for start in self.branches.values():
            branch: Branch | None = start
            while branch and branch not in walked_from:
                walked_from[branch] = start
                branch = self.branches.get(branch.jump or "")
            while branch and walked_from[branch] is start and not branch.endless:
                branch.endless = True
                branch = self.branches.get(branch.jump or "")

    def subject(self, member: Member[Any], name: str = "") -> str:
        """How a message begins. `name` is the member's full name in a run."""
        return f"workflow {self.name}, branch {member.branch}, {member.kind} {name or member.name}"

    def problems(self) -> Iterator[Problem]:
        if ENTRY not in self.branches:
            cause = f"workflow {self.name} has nothing in the branch 'entry', where control starts."
            yield Problem(cause, "Give it a @tb.task without @tb.branch.", self.origin)
        for member in self.members.values():
            for cause, fix in self._faults(member):
                yield Problem(f"{self.subject(member)}: {cause}", fix, member.origin)

    def _faults(self, member: Member[Any]) -> Iterator[tuple[str, str]]:
        branch = self.branches[member.branch]
        one_way = "A branch has one way out: one @tb._if, or jumps to one branch."
        if member.loop != branch.loop:
            yield (
                f"it has loop={member.loop}, but {branch.members[0].name} has loop={branch.loop}.",
                f"Put @tb.branch({branch.name!r}, loop=True) on every member of the branch, or on none.",
            )
        if member.choice and member.kind != "task":
            yield (
                f"@tb._if needs a result to decide on, and a {member.kind} has none.",
                f"Put it on a task that reads one of the tasks of {member.name}.",
            )
        if member.choice and member.jump:
            yield "it has both @tb._if and @tb.jump.", one_way
        elif member in branch.exits[1:] and not (member.jump and member.jump == branch.jump):
            yield (
                f"it has {_way_out(member)}, and {branch.exits[0].name} has {_way_out(branch.exits[0])}.",
                one_way,
            )
        for target in dict.fromkeys([member.jump, *(member.choice.routes.values() if member.choice else ())]):
            if target and target not in self.branches:
                known = f"The branches are: {', '.join(self.branches)}."
                yield f"there is no branch {target!r} to go to.", did_you_mean(target, self.branches, known)


def _way_out(member: Member[Any]) -> str:
    return f"@tb.jump({member.jump!r})" if member.jump else "@tb._if"
