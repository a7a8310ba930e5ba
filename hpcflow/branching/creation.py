"""Making a task of a node, or of a mistake."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hpcflow.branching.exchange import Exchange
from hpcflow.branching.groups import Function, Slot, call_group, failing_group, gather_group
from hpcflow.branching.members import Member
from hpcflow.branching.mistakes import Mistake, blame, users
from hpcflow.branching.nodes import Node
from hpcflow.branching.resolution import Resolver
from hpcflow.branching.scopes import Stopped, Viewpoint
from hpcflow.branching.targets import known_function
from hpcflow.branching.terms import Template, Term, template
from hpcflow.branching.workflows import node_of
from hpcflow.graph.model import Group
from hpcflow.pytask.fingerprints import fingerprint
from hpcflow.util.errors import InputError


class Creator:
    def __init__(self, root: str, resolver: Resolver, exchange: Exchange) -> None:
        self.read: set[str] = set()  # the tasks whose output another task takes
        self._root = root
        self._resolver = resolver
        self._exchange = exchange
        self._named: dict[str, Function] = {}
        self._choices: dict[Member[Any], Template] = {}

    async def task(self, slot: Slot, source: Member[Any] | Node[Any], viewpoint: Viewpoint) -> Term:
        """Create a task. If it has a mistake it is created all the same, to fail in its turn."""
        try:
            choice = results = None
            if isinstance(source, Node):
                node = source
            else:
                assert viewpoint.visit
                node = node_of(viewpoint.visit.scope.instance, source)
                choice = self._choice(source)
                results = tuple(source.results) if source.kind == "generator" else None
            function = await self._function(node, viewpoint)
            arguments = {
                key: await self._resolver.term(given, viewpoint, f"the argument {key!r}")
                for key, given in node.arguments.items()
            }
            resources = node.resources or source.resources
            self._create(call_group(slot, function, arguments, resources, choice, results))
        except (InputError, Stopped) as error:
            self.failure(slot, error)
        return Term(slot.name)

    def result(self, slot: Slot, prefix: str, patterns: tuple[str, ...], tasks: Sequence[str]) -> None:
        self._create(gather_group(slot, prefix, patterns, tasks))

    def failure(self, slot: Slot, error: InputError | Stopped, hidden: bool = False) -> None:
        if isinstance(error, Stopped):  # it is listed, and the engine cancels it
            slot = slot._replace(gate=tuple(dict.fromkeys([*slot.gate, error.culprit])))
            error = Mistake(f"it cannot run, since {error.culprit} did not succeed.")
        self._create(failing_group(slot, blame(error, slot.subject, slot.origin), hidden))

    def stop(self, slot: Slot, error: InputError) -> Stopped:
        """Report a mistake that belongs to no task."""
        self.failure(slot, error, hidden=True)
        return Stopped(slot.name)

    def _choice(self, member: Member[Any]) -> Template | None:
        if member.choice and member not in self._choices:
            self._choices[member] = template(self._root, tuple(member.choice), "its @tb._if", data=False)
        return self._choices.get(member)

    async def _function(self, node: Node[Any], viewpoint: Viewpoint) -> Function:
        target = node.target
        if isinstance(target, str):
            if target not in self._named:
                code = users(fingerprint, known_function(target) or target, self._root)
                self._named[target] = Function(target, code, None)
            return self._named[target]
        packed = template(self._root, target, "its target", data=False, text=node.label)
        term = await self._resolver.filled(packed, viewpoint)
        return Function(node.label, term.digest, term)

    def _create(self, group: Group) -> None:
        self.read.update(need.producer for need in group.needs if not need.control)
        self._exchange.groups.append(group)
