"""The state of an evaluation: its workflows, their visits to branches, and what it awaits of the engine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hpcflow.branching.arguments import Argument
from hpcflow.branching.futures import CoroutineLoop, Future
from hpcflow.branching.members import INIT
from hpcflow.branching.workflows import Branch, structure_of
from hpcflow.graph.model import Group
from hpcflow.graph.values import END, Delivered, Key, Value

Prerequisites = tuple[str, ...]  # the tasks that must succeed first: the latest condition or jumps


class UpstreamFailed(Exception):
    """What is awaited will not come, because of a failure that is reported where it happened."""

    def __init__(self, failed_task: str) -> None:
        self.failed_task = failed_task  # a task that has failed or been cancelled


class LookupScope(NamedTuple):
    """From where a reference is looked up."""

    visit: BranchVisit | None = None  # None for the arguments of a root, or of a yielded item
    member: str = ""
    in_phi: bool = False
    # The other roots, or the workflows that the same generator yielded, by the id of their instance.
    siblings: Mapping[int, WorkflowScope] = {}


class WorkflowScope:
    """One workflow in the run."""

    flow: Future[Prerequisites]  # the end of its control flow, with the last visit's prerequisites

    def __init__(self, name: str, instance: object, given_at: LookupScope, depth: int) -> None:
        self.name = name
        self.prefix = f"{name}/" if name else ""
        self.instance = instance
        self.structure = structure_of(instance)
        self.given_at = given_at  # where its variables were given
        self.depth = depth
        self.variables: dict[str, Future[Referent]] = {}
        self.visits: list[BranchVisit] = []
        self.arrivals: dict[str, Future[None]] = {}  # by branch: set when control reaches it, or ends
        self.contents: Future[ContainedTasks] | None = None

    @property
    def latest(self) -> Mapping[str, BranchVisit]:
        """The latest visit to each branch so far."""
        return self.visits[-1].latest if self.visits else {}


class BranchVisit:
    """One visit to a branch. `latest` has the latest visit to every branch as of this one."""

    __slots__ = ("branch", "came_from", "latest", "members", "number", "prerequisites", "previous", "scope")

    def __init__(self, scope: WorkflowScope, branch: Branch, prerequisites: Prerequisites) -> None:
        self.scope = scope
        self.branch = branch
        self.prerequisites = prerequisites
        self.came_from: Branch | None = scope.visits[-1].branch if scope.visits else None
        self.previous = scope.latest.get(branch.name)
        self.number: int = self.previous.number + 1 if self.previous else 1
        self.latest: dict[str, BranchVisit] = {**scope.latest, branch.name: self}
        self.members: dict[str, Future[Referent]] = {}

    def name_of(self, member: str) -> str:
        return f"{self.scope.prefix}{member}" + (f"-{self.number:03}" if self.branch.loop else "")


class GeneratorScope:
    """One generator in the run."""

    contents: Future[ContainedTasks]  # of all that it yields

    def __init__(self, name: str) -> None:
        self.name = name
        self.results: dict[str, Future[Argument]] = {}


class ContainedTasks(NamedTuple):
    """The names of all tasks within a workflow or generator, once it has stopped growing."""

    tasks: list[str]
    generator_tasks: list[str]  # the `init` and results of generators


Referent = Argument | WorkflowScope | GeneratorScope  # what a reference can lead to


class EngineRequests:
    """The groups that an evaluation wants created, and the values that its coroutines await."""

    def __init__(self, coroutines: CoroutineLoop) -> None:
        self.groups: list[Group] = []  # to create, producers first
        self.to_watch: list[Key] = []  # values to ask for, once those groups exist
        self.outstanding = 0  # how many values have been asked for and not delivered
        self._coroutines = coroutines
        self._deliveries: dict[Key, Future[Delivered]] = {}

    def deliver(self, key: Key, delivered: Delivered) -> None:
        self.outstanding -= 1
        self._coroutines.set_result(self._deliveries[key], delivered)

    async def output(self, task: str, name: str) -> Value:
        """Await a task's output. Raises UpstreamFailed if it will never come."""
        return await self._value(task, self._request((task, name)))

    async def success(self, tasks: Iterable[str]) -> None:
        """Await the end of tasks. Raises UpstreamFailed if one does not succeed."""
        for task, delivery in [(task, self._request((task, END))) for task in tasks]:
            await self._value(task, delivery)

    async def end_of(self, scope: WorkflowScope) -> None:
        """Await the end of a control flow, and the success of its last jumps, which it runs ahead of."""
        await self.success(await scope.flow)

    def _request(self, key: Key) -> Future[Delivered]:
        if key not in self._deliveries:
            self._deliveries[key] = Future()
            self.to_watch.append(key)
            self.outstanding += 1
        return self._deliveries[key]

    @staticmethod
    async def _value(task: str, delivery: Future[Delivered]) -> Value:
        delivered = await delivery
        if not isinstance(delivered, Value):
            raise UpstreamFailed(task)
        return delivered


class TaskLister:
    """Lists the tasks within workflows and generators, once every control flow in them has ended."""

    def __init__(self, coroutines: CoroutineLoop, requests: EngineRequests) -> None:
        self._coroutines = coroutines
        self._requests = requests

    async def contents(self, referents: Iterable[Referent | Future[Referent]]) -> ContainedTasks:
        found = ContainedTasks([], [])
        # All are started before any is awaited, so that their requests go out together.
        parts: list[Future[ContainedTasks]] = []
        for each in referents:
            referent = await each if isinstance(each, Future) else each
            if isinstance(referent, Argument):
                found.tasks.append(referent.task)
            elif isinstance(referent, GeneratorScope):
                parts.append(self._coroutines.start(self._of_generator(referent)))
            else:
                referent.contents = referent.contents or self._coroutines.start(self._of_scope(referent))
                parts.append(referent.contents)
        for part in parts:
            inner = await part
            found.tasks.extend(inner.tasks)
            found.generator_tasks.extend(inner.generator_tasks)
        return found

    async def _of_scope(self, scope: WorkflowScope) -> ContainedTasks:
        await self._requests.end_of(scope)
        return await self.contents([future for visit in scope.visits for future in visit.members.values()])

    async def _of_generator(self, generator: GeneratorScope) -> ContainedTasks:
        yielded = await generator.contents
        results = [(await result).task for result in generator.results.values()]
        return ContainedTasks(yielded.tasks, [f"{generator.name}/{INIT}", *results, *yielded.generator_tasks])
