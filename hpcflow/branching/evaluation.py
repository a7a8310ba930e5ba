"""The control flow of a run: which tasks exist, given the decisions so far. It does no waiting itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import json

from hpcflow.branching import payloads
from hpcflow.branching.cells import Cell, Cells
from hpcflow.branching.contents import Lister
from hpcflow.branching.creation import Creator
from hpcflow.branching.exchange import Exchange
from hpcflow.branching.groups import Slot
from hpcflow.branching.members import ENTRY, INIT, Member
from hpcflow.branching.mistakes import Mistake, users
from hpcflow.branching.nodes import Node
from hpcflow.branching.patterns import matches
from hpcflow.branching.resolution import Resolver
from hpcflow.branching.scopes import Contents, Fan, Gate, Place, Scope, Stopped, Viewpoint, Visit
from hpcflow.branching.seeds import Seed
from hpcflow.branching.structure import Branch
from hpcflow.branching.terms import Term
from hpcflow.branching.workflows import subworkflow_of
from hpcflow.graph.model import Group
from hpcflow.pytask.pickling import unpack
from hpcflow.util.errors import HpcflowError, InputError, Problem

MAX_DEPTH = 1000
_BATCH = 500


class Evaluation:
    """Call `advance`, pass `exchange.questions` on and answer them, until none is unanswered."""

    def __init__(self, root: str, roots: Sequence[Seed]) -> None:
        self._root = root
        self._cells = Cells(passed_on=(InputError, Stopped))
        self.exchange = Exchange(self._cells)
        self._creator = Creator(root, Resolver(root, self._cells, self.exchange), self.exchange)
        self._lister = Lister(self._cells, self.exchange)
        siblings: dict[int, Scope] = {}
        given_at = Viewpoint(siblings=siblings)
        self._roots = [self._enter(name, instance, given_at, 1, ()) for name, instance in roots]
        siblings.update((id(scope.instance), scope) for scope in self._roots)

    def advance(self) -> Iterator[list[Group]]:
        """All groups that can be made with the answers so far, in batches."""
        exchange = self.exchange
        more = True
        while more:
            more = self._cells.step() or (not exchange.unanswered and self._cells.break_cycles(_cycle))
            if len(exchange.groups) >= (_BATCH if more else 1):
                batch, exchange.groups = exchange.groups, []
                yield batch

    def close(self) -> None:
        self._cells.close()

    def results(self) -> Iterator[str]:
        """The tasks of the root workflows that lead to nothing further."""
        for scope in self._roots:
            for visit in scope.latest.values():
                for member in visit.branch.members:
                    name = visit.name_of(member.name)
                    own = [name] if member.kind == "task" and not member.choice else []
                    names = own + [f"{name}/{result}" for result in member.results]
                    yield from (each for each in names if each not in self._creator.read)

    # Control flow

    def _enter(self, name: str, instance: object, given_at: Viewpoint, depth: int, gate: Gate) -> Scope:
        scope = Scope(name, instance, given_at, depth)
        if depth > MAX_DEPTH:
            cause = (
                f"workflow {scope.structure.name} is nested more than {MAX_DEPTH:,} deep, in {name[:60]}..."
            )
            fix = "A workflow that contains itself needs a @tb._if that ends the nesting."
            raise HpcflowError(str(Problem(cause, fix, scope.structure.origin)))
        scope.flow = self._cells.start(self._flow(scope, gate))
        return scope

    async def _flow(self, scope: Scope, gate: Gate) -> Gate:
        branch: Branch | None = scope.structure.branches[ENTRY]
        try:
            while branch:
                branch, gate = await self._leave(self._visit(scope, branch, gate))
        finally:
            for arrival in scope.arrivals.values():
                self._cells.fill(arrival, None)
        return gate

    def _visit(self, scope: Scope, branch: Branch, gate: Gate) -> Visit:
        visit = Visit(scope, branch, gate)
        scope.visits.append(visit)
        make = {"task": self._creator.task, "subworkflow": self._subworkflow, "generator": self._generator}
        for member in branch.members:
            name = visit.name_of(member.name)
            slot = Slot(name, scope.structure.subject(member, name), member.origin, gate)
            work = make[member.kind](slot, member, Viewpoint(visit, member.name))
            visit.members[member.name] = self._cells.start(work, name)
        if arrival := scope.arrivals.pop(branch.name, None):
            self._cells.fill(arrival, None)
        return visit

    async def _leave(self, visit: Visit) -> tuple[Branch | None, Gate]:
        """The next branch, and what its tasks must wait for."""
        branch, structure = visit.branch, visit.scope.structure
        if not branch.exits:
            return None, visit.gate
        places = [await visit.members[member.name] for member in branch.exits]
        gate = tuple(place.task for place in places if isinstance(place, Term)) or visit.gate
        try:
            if branch.jump:
                # A task's jump needs no wait here, as the gate holds the next branch back.
                nested = await self._lister.contents(
                    [place for place in places if not isinstance(place, Term)]
                )
                await self.exchange.success(
                    [*nested.tasks, *nested.machinery, *(gate if branch.endless else ())]
                )
                target = branch.jump
            else:
                decision = await self.exchange.output(gate[0], payloads.BRANCH)
                if decision.data:
                    raise Mistake(*json.decode(decision.data))
                target = json.decode(decision.json)
            following = structure.branches[target] if target else None
            if following:
                _check_room(visit.latest.get(following.name))
        except InputError as error:
            member = branch.exits[0]
            name = visit.name_of(member.name)
            slot = Slot(f"{name} (next branch)", structure.subject(member, name), member.origin, gate)
            raise self._creator.stop(slot, error) from None
        return following, gate

    # Members

    async def _subworkflow(self, slot: Slot, member: Member[Any], viewpoint: Viewpoint) -> Place:
        assert viewpoint.visit
        scope = viewpoint.visit.scope
        try:
            instance = subworkflow_of(scope.instance, member)
        except InputError as error:
            raise self._creator.stop(slot, error) from None
        return self._enter(slot.name, instance, viewpoint, scope.depth + 1, slot.gate)

    async def _generator(self, slot: Slot, member: Member[Any], viewpoint: Viewpoint) -> Place:
        fan = Fan(slot.name)
        init = slot._replace(name=f"{slot.name}/{INIT}")
        started = self._cells.start(self._creator.task(init, member, viewpoint), init.name)
        assert viewpoint.visit
        fan.contents = self._cells.start(self._grow(slot, started, viewpoint.visit.scope.depth + 1))
        for result, patterns in member.results.items():
            name = f"{slot.name}/{result}"
            work = self._result(slot._replace(name=name, gate=(init.name,)), fan, patterns)
            fan.results[result] = self._cells.start(work, name)
        return fan

    async def _grow(self, slot: Slot, started: Cell[Term], depth: int) -> Contents:
        init = (await started).task
        yielded = await self.exchange.output(init, payloads.YIELDED)
        try:
            seeds: list[Seed] = users(unpack, self._root, yielded)
        except InputError as error:
            raise self._creator.stop(slot, error) from None
        siblings: dict[int, Scope] = {}
        given_at = Viewpoint(siblings=siblings)
        places: list[Place | Cell[Place]] = []
        for name, item in seeds:
            name = f"{slot.name}/{name}"
            if isinstance(item, Node):
                own = Slot(name, f"{slot.subject}, task {name}", slot.origin, (init,))
                places.append(self._cells.start(self._creator.task(own, item, given_at), name))
            else:
                siblings[id(item)] = scope = self._enter(name, item, given_at, depth, (init,))
                places.append(scope)
        return await self._lister.contents(places)

    async def _result(self, slot: Slot, fan: Fan, patterns: tuple[str, ...]) -> Term:
        prefix = f"{fan.name}/"
        try:
            tasks = sorted(
                name for name in (await fan.contents).tasks if matches(name[len(prefix) :], patterns)
            )
            self._creator.result(slot, prefix, patterns, tasks)
        except (InputError, Stopped) as error:
            self._creator.failure(slot, error)
        return Term(slot.name)


def _check_room(last: Visit | None) -> None:
    """Whether the branch of this visit may be visited again."""
    if last is None or last.number < last.branch.max_visits:
        return
    name = last.branch.name
    if not last.branch.loop:
        fix = f"Put @tb.branch({name!r}, loop=True) on every member of that branch."
        raise Mistake(f"it leads to the branch {name!r} a second time, and that is not a loop.", fix)
    fix = f"To allow more, write @tb.branch({name!r}, loop=True, max_visits=...)."
    if last.branch.endless:
        fix = f"Only jumps lead round this loop, so it never ends: give it a @tb._if. {fix}"
    raise Mistake(f"the branch {name!r} has reached its limit of {last.number:,} visits.", fix)


def _cycle(labels: list[str]) -> Mistake:
    shown = labels if len(labels) <= 12 else [*labels[:6], "...", *labels[-5:]]
    fix = "Remove one of these references. In a loop, reach the previous visit with self.Phi(...)."
    return Mistake(f"tasks need each other in a cycle: {' -> '.join([*shown, labels[0]])}.", fix)
