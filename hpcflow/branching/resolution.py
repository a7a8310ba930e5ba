"""Tracing references to the tasks that they mean.

The answer depends only on the visit from which a reference is looked up, never on the order in which
tasks end. A replay therefore gives every task the same inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from hpcflow.branching.cells import Cell, Cells
from hpcflow.branching.exchange import Exchange
from hpcflow.branching.members import ENTRY, Member
from hpcflow.branching.mistakes import Mistake, users
from hpcflow.branching.references import Reference, Step, steps_text
from hpcflow.branching.scopes import Fan, Place, Scope, Viewpoint, Visit
from hpcflow.branching.terms import Template, Term, template
from hpcflow.branching.workflows import arguments_of, is_workflow
from hpcflow.util.errors import did_you_mean


def phi_argument(given: object) -> object:
    """An argument of Phi may be put in a lambda."""
    if type(given) is FunctionType and given.__code__.co_argcount == len(given.__defaults__ or ()):
        return users(given)
    return given


class Resolver:
    def __init__(self, root: str, cells: Cells, exchange: Exchange) -> None:
        self._root = root
        self._cells = cells
        self._exchange = exchange

    async def term(self, given: object, viewpoint: Viewpoint, what: str) -> Term:
        """An argument. It is ready once all the tasks that it needs have been created."""
        place = await self._place(given, viewpoint, what)
        if isinstance(place, Term):
            return place
        kind, inside = _kind_and_contents(place)
        fix = f"Refer to one of its parts: {', '.join(inside)}."
        raise Mistake(
            f"{what} is the whole {kind} {place.name!r}, which has no value.", fix if inside else ""
        )

    async def filled(self, packed: Template, viewpoint: Viewpoint, base: Term | None = None) -> Term:
        parts = [await self.term(hole, viewpoint, repr(hole)) for hole in packed.holes]
        return Term("", packed, parts, base)

    async def _place(self, given: object, viewpoint: Viewpoint, what: str) -> Place:
        if type(given) is Reference:
            place = await self._start(given, viewpoint, what)
            return await self._follow(place, given._steps_, viewpoint)
        if is_workflow(given):
            fix = "Return it from a @tb.subworkflow method, and refer to one of its tasks."
            raise Mistake(f"{what} is the whole workflow {type(given).__name__}, which has no value.", fix)
        packed = given if type(given) is Template else template(self._root, given, what)
        return await self.filled(packed, viewpoint)

    async def _start(self, reference: Reference, viewpoint: Viewpoint, what: str) -> Place:
        start, visit = reference._start_, viewpoint.visit
        if isinstance(start, dict):
            return await self._place(_chosen(start, visit), viewpoint._replace(in_phi=True), what)
        if visit and reference._owner_ is visit.scope.instance:
            member = visit.scope.structure.members.get(start)
            if member is None:
                return await self._variable(visit.scope, start)
            return await _visit_meant(member, visit, viewpoint).members[start]
        if sibling := viewpoint.siblings.get(id(reference._owner_)):
            return await self._within(sibling, start)
        owner = type(reference._owner_).__name__
        cause = f"{what} refers to {start!r} of a {owner} that is not part of this workflow."
        raise Mistake(cause, "Return that workflow from a @tb.subworkflow method, and go through `self`.")

    async def _follow(self, place: Place, steps: Sequence[Step], viewpoint: Viewpoint) -> Place:
        for at, (step, name) in enumerate(steps):
            if isinstance(place, Term):
                text = steps_text(steps[at:])
                packed = template(self._root, steps[at:], text, data=False, text=text)
                return await self.filled(packed, viewpoint, place)
            kind, inside = _kind_and_contents(place)
            if step == "call" or not isinstance(name, str) or name not in inside:
                cause = f"the {kind} {place.name!r} has no {steps_text([(step, name)]).lstrip('.')}."
                known = f"It has: {', '.join(inside) or 'nothing'}."
                raise Mistake(cause, did_you_mean(name, inside, known) if isinstance(name, str) else known)
            place = await (place.results[name] if isinstance(place, Fan) else self._within(place, name))
        return place

    def _variable(self, scope: Scope, name: str) -> Cell[Place]:
        # Each is traced once, in a coroutine of its own: a chain of any length then costs no stack.
        if name not in scope.variables:
            label = f"the variable {scope.prefix}{name}"
            scope.variables[name] = self._cells.start(self._given(scope, name, label), label)
        return scope.variables[name]

    async def _given(self, scope: Scope, name: str, label: str) -> Place:
        given = arguments_of(scope.instance).get(name, scope.structure.variables[name].default)
        visit, member = scope.given_at.visit, scope.given_at.member
        try:
            return await self._place(given, scope.given_at, "its value")
        except Mistake as mistake:
            cause, fix, where = mistake.problems[0]
            if where:
                raise
            where = visit.scope.structure.members[member].origin if visit else scope.structure.origin
            raise Mistake(f"{label}: {cause}", fix, where) from None

    async def _within(self, scope: Scope, name: str) -> Place:
        """A member or variable, as seen from outside its workflow."""
        member = scope.structure.members.get(name)
        if member is None:
            return await self._variable(scope, name)
        if not (member.loop or member.branch in scope.latest or scope.flow.ready):
            arrival = scope.arrivals.setdefault(member.branch, Cell())
            arrival.awaits = scope.flow
            await arrival
        if member.loop or member.branch not in scope.latest:
            await self._exchange.end_of(scope)
        if member.branch not in scope.latest:
            raise Mistake(
                f"it needs {scope.prefix}{name}, which was never reached: the control flow of "
                f"{scope.structure.name} ended without visiting the branch {member.branch!r}.",
                "Jump from every arm to one branch, join them there with self.Phi, and refer to that task.",
            )
        return await scope.latest[member.branch].members[name]


def _chosen(arguments: dict[str, object], visit: Visit | None) -> object:
    if visit is None:
        raise Mistake("Phi has a meaning only in the methods of a workflow.")
    key = visit.came_from.name if visit.came_from else "default"
    if key in arguments:
        return phi_argument(arguments[key])
    if visit.came_from is None:
        cause = f"Phi has no default=, and this is the first visit to {ENTRY!r}, which follows no branch."
        raise Mistake(cause, "Add default=... to it.")
    fix = f"Add {key}=... to it." + " default= is only for the first visit to 'entry'." * (
        "default" in arguments
    )
    raise Mistake(f"control came from the branch {key!r}, and Phi has no argument for that.", fix)


def _visit_meant(member: Member[Any], visit: Visit, viewpoint: Viewpoint) -> Visit:
    """Which visit a reference to a member of the same workflow means."""
    looks_back = viewpoint.in_phi and (visit.came_from is visit.branch or member.name == viewpoint.member)
    if looks_back and member.branch == visit.branch.name and visit.previous:
        return visit.previous
    if member.branch not in visit.latest:
        raise Mistake(
            f"it refers to {member.name!r}, in the branch {member.branch!r}, which has not been visited.",
            "Move it to a later branch, or choose between the branches before it with self.Phi(...).",
        )
    return visit.latest[member.branch]


def _kind_and_contents(place: Scope | Fan) -> tuple[str, list[str]]:
    if isinstance(place, Fan):
        return "generator", list(place.results)
    return "subworkflow", [*place.structure.members, *place.structure.variables]
