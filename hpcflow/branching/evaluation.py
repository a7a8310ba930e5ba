"""The control flow of a run: which tasks exist, given the results of its conditions so far."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Raw, json

from hpcflow.branching.arguments import Argument
from hpcflow.branching.futures import CoroutineLoop, Future
from hpcflow.branching.groups import TaskFactory, TaskPosition
from hpcflow.branching.members import ENTRY, INIT, Member, Node
from hpcflow.branching.mistakes import Mistake, call_user_code
from hpcflow.branching.resolution import ReferenceResolver
from hpcflow.branching.roots import NamedItem
from hpcflow.branching.scopes import (
    BranchVisit,
    ContainedTasks,
    EngineRequests,
    GeneratorScope,
    LookupScope,
    Prerequisites,
    Referent,
    TaskLister,
    UpstreamFailed,
    WorkflowScope,
)
from hpcflow.branching.tasks import RESULTS, YIELDED
from hpcflow.branching.workflows import Branch, subworkflow_of
from hpcflow.graph.context import Context
from hpcflow.graph.front_end import BRANCH
from hpcflow.graph.model import Group
from hpcflow.graph.values import Value
from hpcflow.pytask.importing import open_code, working_in
from hpcflow.pytask.pickling import unpack
from hpcflow.util.errors import HpcflowError, InputError, Problem

MAX_DEPTH = 1000
_BATCH = 500


def run_evaluator(ctx: Context) -> None:
    """The entry of the hidden task that drives an Evaluation, beside the head."""
    code = open_code(ctx.root)
    evaluation = Evaluation(ctx.root, unpack(ctx.root, json.decode(ctx.group.payload, type=Value)))
    requests = evaluation.requests
    with working_in(code.sources.cwd), contextlib.closing(evaluation):
        while True:
            for batch in evaluation.advance():
                ctx.create(batch)
            if not requests.outstanding:
                break
            ctx.watch(requests.to_watch)
            requests.to_watch = []
            for key in ctx.wait(()):
                requests.deliver(key, ctx.values[key])
    ctx.output(RESULTS, Value(json=Raw(json.encode(list(evaluation.results())))))


class Evaluation:
    """Follows every workflow's control flow in a coroutine. It does no waiting itself.

    Call `advance`, create its groups, watch `requests.to_watch` and deliver those values. Repeat until no
    request is outstanding.
    """

    def __init__(self, root: str, roots: Sequence[NamedItem]) -> None:
        self._root = root
        self._coroutines = CoroutineLoop(caught=(InputError, UpstreamFailed))
        self.requests = EngineRequests(self._coroutines)
        resolver = ReferenceResolver(root, self._coroutines, self.requests)
        self._factory = TaskFactory(root, resolver, self.requests)
        self._lister = TaskLister(self._coroutines, self.requests)
        siblings: dict[int, WorkflowScope] = {}
        given_at = LookupScope(siblings=siblings)
        self._roots = [self._enter(name, instance, given_at, 1, ()) for name, instance in roots]
        siblings.update((id(scope.instance), scope) for scope in self._roots)

    def advance(self) -> Iterator[list[Group]]:
        """All groups that can be made with the values delivered so far, in batches."""
        requests = self.requests
        more = True
        while more:
            more = self._coroutines.step() or (
                not requests.outstanding and self._coroutines.break_cycles(_cycle)
            )
            if len(requests.groups) >= (_BATCH if more else 1):
                batch, requests.groups = requests.groups, []
                yield batch

    def close(self) -> None:
        self._coroutines.close()

    def results(self) -> Iterator[str]:
        """The tasks of the root workflows whose output no other task reads."""
        for scope in self._roots:
            for visit in scope.latest.values():
                for member in visit.branch.members:
                    name = visit.name_of(member.name)
                    own = [name] if member.kind == "task" and not member.choice else []
                    names = own + [f"{name}/{result}" for result in member.results]
                    yield from (each for each in names if each not in self._factory.read)

    # Control flow

    def _enter(
        self, name: str, instance: object, given_at: LookupScope, depth: int, prerequisites: Prerequisites
    ) -> WorkflowScope:
        """Start a workflow's control flow."""
        scope = WorkflowScope(name, instance, given_at, depth)
        if depth > MAX_DEPTH:
            cause = (
                f"workflow {scope.structure.name} is nested more than {MAX_DEPTH:,} deep, in {name[:60]}..."
            )
            fix = "A workflow that contains itself needs a @tb._if that ends the nesting."
            raise HpcflowError(str(Problem(cause, fix, scope.structure.origin)))
        scope.flow = self._coroutines.start(self._flow(scope, prerequisites))
        return scope

    async def _flow(self, scope: WorkflowScope, prerequisites: Prerequisites) -> Prerequisites:
        """Visit one branch after another, and return the prerequisites of the last."""
        branch: Branch | None = scope.structure.branches[ENTRY]
        try:
            while branch:
                branch, prerequisites = await self._leave(self._visit(scope, branch, prerequisites))
        finally:
            for arrival in scope.arrivals.values():
                self._coroutines.set_result(arrival, None)
        return prerequisites

    def _visit(self, scope: WorkflowScope, branch: Branch, prerequisites: Prerequisites) -> BranchVisit:
        """Start a coroutine for each member of a branch."""
        visit = BranchVisit(scope, branch, prerequisites)
        scope.visits.append(visit)
        make = {"task": self._factory.task, "subworkflow": self._subworkflow, "generator": self._generator}
        for member in branch.members:
            name = visit.name_of(member.name)
            subject = scope.structure.subject(member, name)
            position = TaskPosition(name, subject, branch.name, member.origin, prerequisites)
            work = make[member.kind](position, member, LookupScope(visit, member.name))
            visit.members[member.name] = self._coroutines.start(work, name)
        if arrival := scope.arrivals.pop(branch.name, None):
            self._coroutines.set_result(arrival, None)
        return visit

    async def _leave(self, visit: BranchVisit) -> tuple[Branch | None, Prerequisites]:
        """The next branch, and what its tasks must wait for."""
        branch, structure = visit.branch, visit.scope.structure
        if not branch.exits:
            return None, visit.prerequisites
        referents = [await visit.members[member.name] for member in branch.exits]
        exit_tasks = tuple(each.task for each in referents if isinstance(each, Argument))
        prerequisites = exit_tasks or visit.prerequisites
        try:
            if branch.jump:
                # A task's jump needs no wait here, as the next branch has that task as a prerequisite.
                scopes = [each for each in referents if not isinstance(each, Argument)]
                nested = await self._lister.contents(scopes)
                await self.requests.success(
                    [*nested.tasks, *nested.generator_tasks, *(prerequisites if branch.endless else ())]
                )
                target = branch.jump
            else:
                decision = await self.requests.output(prerequisites[0], BRANCH)
                if decision.data:
                    raise Mistake(*json.decode(decision.data))
                target = json.decode(decision.json)
            following = structure.branches[target] if target else None
            if following:
                _check_visit_limit(visit.latest.get(following.name))
        except InputError as error:
            member = branch.exits[0]
            name = visit.name_of(member.name)
            subject = structure.subject(member, name)
            position = TaskPosition(
                f"{name} (next branch)", subject, branch.name, member.origin, prerequisites
            )
            raise self._factory.stop(position, error) from None
        return following, prerequisites

    # Members

    async def _subworkflow(
        self, position: TaskPosition, member: Member[Any], lookup: LookupScope
    ) -> Referent:
        assert lookup.visit
        scope = lookup.visit.scope
        try:
            instance = subworkflow_of(scope.instance, member)
        except InputError as error:
            raise self._factory.stop(position, error) from None
        return self._enter(position.name, instance, lookup, scope.depth + 1, position.prerequisites)

    async def _generator(self, position: TaskPosition, member: Member[Any], lookup: LookupScope) -> Referent:
        """Create a generator's `init` task, and start the coroutines for its items and its results."""
        generator = GeneratorScope(position.name)
        init = position._replace(name=f"{position.name}/{INIT}")
        started = self._coroutines.start(self._factory.task(init, member, lookup), init.name)
        assert lookup.visit
        depth = lookup.visit.scope.depth + 1
        generator.contents = self._coroutines.start(self._expand(position, started, depth))
        for result, patterns in member.results.items():
            name = f"{position.name}/{result}"
            work = self._result(position._replace(name=name, prerequisites=(init.name,)), generator, patterns)
            generator.results[result] = self._coroutines.start(work, name)
        return generator

    async def _expand(self, position: TaskPosition, started: Future[Argument], depth: int) -> ContainedTasks:
        """Await what a generator yields, start each item, and list all the tasks in them."""
        init = (await started).task
        yielded = await self.requests.output(init, YIELDED)
        try:
            items: list[NamedItem] = call_user_code(unpack, self._root, yielded)
        except InputError as error:
            raise self._factory.stop(position, error) from None
        siblings: dict[int, WorkflowScope] = {}
        given_at = LookupScope(siblings=siblings)
        referents: list[Referent | Future[Referent]] = []
        for name, item in items:
            name = f"{position.name}/{name}"
            if isinstance(item, Node):
                own = position._replace(
                    name=name, subject=f"{position.subject}, task {name}", prerequisites=(init,)
                )
                referents.append(self._coroutines.start(self._factory.task(own, item, given_at), name))
            else:
                siblings[id(item)] = scope = self._enter(name, item, given_at, depth, (init,))
                referents.append(scope)
        return await self._lister.contents(referents)

    async def _result(
        self, position: TaskPosition, generator: GeneratorScope, patterns: tuple[str, ...]
    ) -> Argument:
        """Create one of a generator's results, once all that it yielded has stopped growing."""
        prefix = f"{generator.name}/"
        try:
            tasks = sorted(
                name for name in (await generator.contents).tasks if matches(name[len(prefix) :], patterns)
            )
            self._factory.result(position, prefix, patterns, tasks)
        except (InputError, UpstreamFailed) as error:
            self._factory.failure(position, error)
        return Argument(position.name)


def _check_visit_limit(last: BranchVisit | None) -> None:
    """Raise Mistake if the branch of this visit may not be visited again."""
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


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether any pattern fits the whole name. `*` stays within a segment, and `**` spans any number."""
    segments = name.split("/")
    return any(_fits(segments, pattern) for pattern in patterns)


def _fits(segments: Sequence[str], pattern: str) -> bool:
    total = len(segments)
    used = {0}  # how many segments the parts so far can account for
    for part in pattern.split("/"):
        if part == "**":
            used = set(range(min(used), total + 1))
        else:
            used = {count + 1 for count in used if count < total and fnmatchcase(segments[count], part)}
        if not used:
            return False
    return total in used
