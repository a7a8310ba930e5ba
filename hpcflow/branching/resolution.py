"""Tracing references to the tasks that they mean.

The answer depends only on the visit from which a reference is looked up, never on the order in which
tasks end. A replay therefore gives every task the same inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hpcflow.branching.arguments import Argument, PackedArgument, pack_argument
from hpcflow.branching.futures import CoroutineLoop, Future
from hpcflow.branching.members import ENTRY, Member
from hpcflow.branching.mistakes import Mistake
from hpcflow.branching.references import Access, Reference, accesses_text, phi_argument
from hpcflow.branching.scopes import (
    BranchVisit,
    EngineRequests,
    GeneratorScope,
    LookupScope,
    Referent,
    WorkflowScope,
)
from hpcflow.branching.workflows import arguments_of, is_workflow
from hpcflow.util.errors import did_you_mean


class ReferenceResolver:
    """Turns what a method gives as an argument into an Argument, awaiting branches where needed."""

    def __init__(self, root: str, coroutines: CoroutineLoop, requests: EngineRequests) -> None:
        self._root = root
        self._coroutines = coroutines
        self._requests = requests

    async def argument(self, given: object, lookup: LookupScope, what: str) -> Argument:
        """Resolve what must have a value. It returns once all the tasks that it needs are created."""
        referent = await self._resolve(given, lookup, what)
        if isinstance(referent, Argument):
            return referent
        kind, inside = _kind_and_contents(referent)
        fix = f"Refer to one of its parts: {', '.join(inside)}."
        raise Mistake(
            f"{what} is the whole {kind} {referent.name!r}, which has no value.", fix if inside else ""
        )

    async def resolve_references(
        self, packed: PackedArgument, lookup: LookupScope, base: Argument | None = None
    ) -> Argument:
        """Resolve each reference in a packed argument."""
        parts = [await self.argument(reference, lookup, repr(reference)) for reference in packed.references]
        return Argument("", packed, parts, base)

    async def _resolve(self, given: object, lookup: LookupScope, what: str) -> Referent:
        if type(given) is Reference:
            referent = await self._start(given, lookup, what)
            return await self._follow(referent, given._accesses_, lookup)
        if is_workflow(given):
            fix = "Return it from a @tb.subworkflow method, and refer to one of its tasks."
            raise Mistake(f"{what} is the whole workflow {type(given).__name__}, which has no value.", fix)
        packed = given if type(given) is PackedArgument else pack_argument(self._root, given, what)
        return await self.resolve_references(packed, lookup)

    async def _start(self, reference: Reference, lookup: LookupScope, what: str) -> Referent:
        """What a reference starts at, before any of its accesses."""
        start, visit = reference._start_, lookup.visit
        if isinstance(start, dict):
            return await self._resolve(_phi_choice(start, visit), lookup._replace(in_phi=True), what)
        if visit and reference._owner_ is visit.scope.instance:
            member = visit.scope.structure.members.get(start)
            if member is None:
                return await self._variable(visit.scope, start)
            return await _visit_meant(member, visit, lookup).members[start]
        if sibling := lookup.siblings.get(id(reference._owner_)):
            return await self._within(sibling, start)
        owner = type(reference._owner_).__name__
        cause = f"{what} refers to {start!r} of a {owner} that is not part of this workflow."
        raise Mistake(cause, "Return that workflow from a @tb.subworkflow method, and go through `self`.")

    async def _follow(self, referent: Referent, accesses: Sequence[Access], lookup: LookupScope) -> Referent:
        """Follow accesses into subworkflows and generators. Those on a value are left to the consumer."""
        for at, (access, name) in enumerate(accesses):
            if isinstance(referent, Argument):
                text = accesses_text(accesses[at:])
                packed = pack_argument(self._root, accesses[at:], text, data=False, text=text)
                return await self.resolve_references(packed, lookup, referent)
            kind, inside = _kind_and_contents(referent)
            if access == "call" or not isinstance(name, str) or name not in inside:
                cause = f"the {kind} {referent.name!r} has no {accesses_text([(access, name)]).lstrip('.')}."
                known = f"It has: {', '.join(inside) or 'nothing'}."
                raise Mistake(cause, did_you_mean(name, inside, known) if isinstance(name, str) else known)
            if isinstance(referent, GeneratorScope):
                referent = await referent.results[name]
            else:
                referent = await self._within(referent, name)
        return referent

    def _variable(self, scope: WorkflowScope, name: str) -> Future[Referent]:
        # Each is traced once, in a coroutine of its own: a chain of any length then costs no stack.
        if name not in scope.variables:
            label = f"the variable {scope.prefix}{name}"
            scope.variables[name] = self._coroutines.start(self._given(scope, name, label), label)
        return scope.variables[name]

    async def _given(self, scope: WorkflowScope, name: str, label: str) -> Referent:
        """Resolve a variable's value, from where it was given."""
        given = arguments_of(scope.instance).get(name, scope.structure.variables[name].default)
        visit, member = scope.given_at.visit, scope.given_at.member
        try:
            return await self._resolve(given, scope.given_at, "its value")
        except Mistake as mistake:
            cause, fix, where = mistake.problems[0]
            if where:
                raise
            where = visit.scope.structure.members[member].origin if visit else scope.structure.origin
            raise Mistake(f"{label}: {cause}", fix, where) from None

    async def _within(self, scope: WorkflowScope, name: str) -> Referent:
        """A member or variable, as seen from outside its workflow."""
        member = scope.structure.members.get(name)
        if member is None:
            return await self._variable(scope, name)
        if not (member.loop or member.branch in scope.latest or scope.flow.ready):
            arrival = scope.arrivals.setdefault(member.branch, Future())
            arrival.awaits = scope.flow
            await arrival
        if member.loop or member.branch not in scope.latest:
            await self._requests.end_of(scope)
        if member.branch not in scope.latest:
            raise Mistake(
                f"it needs {scope.prefix}{name}, which was never reached: the control flow of "
                f"{scope.structure.name} ended without visiting the branch {member.branch!r}.",
                "Jump from every arm to one branch, join them there with self.Phi, and refer to that task.",
            )
        return await scope.latest[member.branch].members[name]


def _phi_choice(arguments: dict[str, object], visit: BranchVisit | None) -> object:
    """The argument of a Phi that applies to this visit."""
    if visit is None:
        raise Mistake("Phi has a meaning only in the methods of a workflow.")
    key = visit.came_from.name if visit.came_from else "default"
    if key in arguments:
        return phi_argument(arguments[key])
    if visit.came_from is None:
        cause = f"Phi has no default=, and this is the first visit to {ENTRY!r}, which follows no branch."
        raise Mistake(cause, "Add default=... to it.")
    fix = f"Add {key}=... to it."
    if "default" in arguments:
        fix += " default= is only for the first visit to 'entry'."
    raise Mistake(f"control came from the branch {key!r}, and Phi has no argument for that.", fix)


def _visit_meant(member: Member[Any], visit: BranchVisit, lookup: LookupScope) -> BranchVisit:
    """Which visit a reference to a member of the same workflow means."""
    looks_back = lookup.in_phi and (visit.came_from is visit.branch or member.name == lookup.member)
    if looks_back and member.branch == visit.branch.name and visit.previous:
        return visit.previous
    if member.branch not in visit.latest:
        raise Mistake(
            f"it refers to {member.name!r}, in the branch {member.branch!r}, which has not been visited.",
            "Move it to a later branch, or choose between the branches before it with self.Phi(...).",
        )
    return visit.latest[member.branch]


def _kind_and_contents(referent: WorkflowScope | GeneratorScope) -> tuple[str, list[str]]:
    if isinstance(referent, GeneratorScope):
        return "generator", list(referent.results)
    return "subworkflow", [*referent.structure.members, *referent.structure.variables]
