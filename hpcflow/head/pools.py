"""Ready tasks, sorted by the kind of job that can run them."""

from __future__ import annotations

import heapq
import zlib
from collections import deque
from collections.abc import Iterator

import msgspec

from hpcflow.graph.resources import Resources
from hpcflow.head.desk import Desk
from hpcflow.instance.journal import Rejected
from hpcflow.site.model import Shape
from hpcflow.site.placement import place
from hpcflow.state.task_graph import NO_PARENT, GraphNode
from hpcflow.util.errors import InputError

BESIDE_HEAD = 4  # the most cores for local tasks
LONGEST_DELAY = 60


class Pool:
    """The work for one shape of job."""

    def __init__(self, shape: Shape, slots: int) -> None:
        self.shape = shape
        self.name = f"{zlib.crc32(msgspec.json.encode(shape)):08x}"
        self.cores = min(shape.cores, slots) if slots and shape.packs and not shape.local else shape.cores
        self.levels: dict[int, dict[object, ReadyQueue]] = {}  # the lines that have work, by depth
        self.running = self.pending = 0  # runners, as last counted

    def lines(self) -> Iterator[ReadyQueue]:
        return (line for level in self.levels.values() for line in level.values())

    def drop(self, line: ReadyQueue) -> None:
        del self.levels[line.depth][line.key]
        if not self.levels[line.depth]:
            del self.levels[line.depth]

    def demand(self, resources: Resources) -> tuple[int, int, int]:
        """The cores, memory and GPUs that a task takes from a runner. What is too big runs alone."""
        shape = self.shape
        if not shape.packs:
            return self.cores, shape.memory, shape.gpus
        memory = min(resources.memory_bytes, shape.memory)
        return min(resources.cores, self.cores), memory, min(resources.gpus, shape.gpus)


class ReadyQueue:
    """Ready tasks that can share a parcel."""

    def __init__(self, pool: Pool, key: object, resources: Resources, depth: int, seconds: float) -> None:
        self.pool, self.key, self.resources, self.depth = pool, key, resources, depth
        self.seconds = seconds  # that a job must have left for one of them
        self.demand = pool.demand(resources)
        room = (pool.cores, pool.shape.memory, pool.shape.gpus)
        self.per_runner = min(have // need for have, need in zip(room, self.demand, strict=True) if need)
        self.cap, self.capped_as = 0, ("", 0)
        self.ready: deque[range] = deque()
        self.size = 0
        self.unclaimed: dict[str, int] = {}  # parcels, and how many of their tasks could start now


class Pools:
    def __init__(self, desk: Desk) -> None:
        self.desk = desk
        self.by_shape: dict[Shape, Pool] = {}
        self._by_resources: dict[Resources, Pool] = {}
        self._rebuilds = desk.graph.rebuilds
        self.delayed: list[tuple[float, int]] = []  # retries, and when they may go

    def of_shape(self, shape: Shape) -> Pool:
        if shape not in self.by_shape:
            self.by_shape[shape] = Pool(shape, self.desk.state.settings.slots)
        return self.by_shape[shape]

    def of_resources(self, resources: Resources) -> Pool:
        if resources not in self._by_resources:
            self._by_resources[resources] = self.of_shape(self._shape_for(resources))
        return self._by_resources[resources]

    @property
    def have_work(self) -> bool:
        return bool(self.delayed) or any(pool.levels for pool in self.by_shape.values())

    def take_in(self) -> None:
        """Line up the tasks that have become ready."""
        graph, retry_states = self.desk.graph, self.desk.state.retry_states
        if self._rebuilds != graph.rebuilds:
            self._rebuilds = graph.rebuilds
            self.delayed.clear()
            for line in (line for pool in self.by_shape.values() for line in pool.lines()):
                line.ready.clear()
                line.size = 0
        while graph.became_ready:
            ready, graph.became_ready = graph.became_ready, []
            for tasks in ready:
                if retry_states and any(task in retry_states for task in tasks):
                    for task in tasks:
                        heapq.heappush(self.delayed, (self.desk.now + self._delay(task), task))
                else:
                    self._line_up(tasks)
        while self.delayed and self.desk.is_time(self.delayed[0][0]):
            task = heapq.heappop(self.delayed)[1]
            self._line_up(range(task, task + 1))

    def _delay(self, task: int) -> float:
        """A passing fault of a node or a filesystem must not use up every retry within a second."""
        past = self.desk.state.retry_states.get(task)
        setbacks = past.failures + max(0, past.losses - 1) if past and not past.in_place else 0
        return (
            min(2 ** min(setbacks - 1, 10), LONGEST_DELAY)
            if setbacks and not self.desk.site.capabilities.one_host
            else 0
        )

    def _line_up(self, tasks: range) -> None:
        state = self.desk.state
        node, resources = state.graph.node_of(tasks.start), state.resources_of(tasks.start)
        try:
            pool = self.of_resources(resources)
        except InputError as error:
            self.desk.record(Rejected(list(tasks), str(error)))
            return
        group, past, shape = node.group, state.retry_states.get(tasks.start), pool.shape
        longest_lost = past.longest_lost if past and shape.default_time else 0
        capped_as = (group.kind, self.nesting(node)) if group.cap else ("", 0)
        key = (resources, capped_as, longest_lost and int(longest_lost).bit_length())
        level = pool.levels.setdefault(node.depth, {})
        line = level.get(key)
        if line is None:
            seconds = resources.seconds or min(2 * longest_lost, shape.max_time or 2 * longest_lost)
            line = level[key] = ReadyQueue(pool, key, resources, node.depth, seconds)
            line.cap, line.capped_as = group.cap, capped_as
        # A retry goes first: its consumers have waited longest.
        (line.ready.appendleft if past else line.ready.append)(tasks)
        line.size += len(tasks)
        self.desk.changed = True

    def nesting(self, node: GraphNode) -> int:
        """Its ancestors of its own kind. Each such level has its own cap, or it would wait for itself."""
        count, kind = 0, node.group.kind
        while node.parent != NO_PARENT:
            node = self.desk.graph.node_of(node.parent)
            count += node.group.kind == kind
        return count

    def _shape_for(self, resources: Resources) -> Shape:
        desk = self.desk
        if resources.local:
            return Shape(queue="head", cpus=min(desk.machine.cores, BESIDE_HEAD), packs=True, local=True)
        if desk.site.capabilities.one_host:
            cores = desk.state.settings.slots or desk.machine.cores
            return Shape(
                cpus=cores, memory=desk.machine.memory, gpus=desk.machine.gpus, packs=True, local=True
            )
        return place(desk.site, resources)
