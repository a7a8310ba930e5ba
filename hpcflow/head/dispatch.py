"""Packing ready tasks into parcels."""

from __future__ import annotations

import math
from itertools import islice

from hpcflow.graph.model import REPLICA_MASK
from hpcflow.graph.values import END, Delivered, Key, Value
from hpcflow.head.desk import Desk, Publish
from hpcflow.head.pools import Pools, ReadyQueue
from hpcflow.instance import timing as pacing
from hpcflow.instance.journal import Published
from hpcflow.instance.messages import MAX_PARCEL, Parcel, ParcelName, ProducedFile, TaskSpec
from hpcflow.state.task_graph import DONE, READY, WAITING, GraphNode

MAX_BACKLOG = 2000  # unclaimed parcels of one line: every claim lists them
MOST_LINES = 16
MAX_BYTES = 4 << 20  # of payloads and values in a parcel
GROWTH = 8  # a parcel holds at most this many tasks for each one of their kind that has finished


class Estimate:
    """How long tasks of one kind take."""

    __slots__ = ("samples", "seconds")

    def __init__(self) -> None:
        self.samples, self.seconds = 0, 0.0

    def add(self, seconds: float) -> None:
        self.samples += 1
        self.seconds += (seconds - self.seconds) / min(self.samples, 32)


class Dispatcher:
    def __init__(self, desk: Desk, pools: Pools) -> None:
        self.desk, self.pools, self.graph = desk, pools, desk.graph
        self.estimates: dict[str, Estimate] = {}
        self.line_of: dict[str, ReadyQueue] = {}  # for unclaimed parcels
        self.backlog = 2  # parcels kept ready for each slot
        self._number = 0
        self._allowance = pacing.Allowance(pacing.PUBLISHING_SHARE * desk.site.limits.file_operations)
        self._capped: dict[tuple[str, int], set[str]] = {}
        for parcel in desk.state.parcels.values():
            node = self.graph.node_of(next(iter(parcel.tasks)))
            if node.group.cap:
                self._capped.setdefault((node.group.kind, pools.nesting(node)), set()).add(parcel.name)

    def estimate_for(self, task: int) -> Estimate:
        kind = self.graph.node_of(task).group.kind
        return self.estimates.get(kind) or self.estimates.setdefault(kind, Estimate())

    def taken(self, parcel: str) -> None:
        """A parcel was claimed or withdrawn."""
        if line := self.line_of.pop(parcel, None):
            del line.unclaimed[parcel]

    def decide(self) -> None:
        for pool in self.pools.by_shape.values():
            # Tasks that each state their own resources make a line each, so only the first few are served.
            most = MOST_LINES + self.backlog * (pool.running + pool.pending) * pool.cores
            for line in [line for level in pool.levels.values() for line in islice(level.values(), most)]:
                self._top_up(line)
                if not (line.ready or line.unclaimed):
                    pool.drop(line)

    def _top_up(self, line: ReadyQueue) -> None:
        pool = line.pool
        slots = max(1, pool.running + pool.pending) * line.per_runner
        wanted = min((self.backlog * pool.running + pool.pending or 1) * line.per_runner, MAX_BACKLOG)
        while line.ready and len(line.unclaimed) < wanted and self._below_cap(line):
            if not (pool.shape.local or self.desk.is_time(self._allowance.free_at)):
                return
            self._publish(line, min(slots, line.cap or slots))

    def _below_cap(self, line: ReadyQueue) -> bool:
        if not line.cap:
            return True
        out = self._capped.setdefault(line.capped_as, set())
        out &= self.desk.state.parcels.keys() if len(out) >= line.cap else out
        return len(out) < line.cap

    def _publish(self, line: ReadyQueue, slots: int) -> None:
        desk, graph = self.desk, self.graph
        span = pacing.parcel_span(desk.pace, line.pool.shape, line.per_runner)
        # Parcels shrink towards the end, so that slots finish together, as far as the budget allows.
        share, least = math.ceil(line.size / (2 * slots)), 0 if line.pool.shape.local else span / 2
        packing = _Packing(desk, Parcel(line.resources, [], [], desk.pace, span))
        items, starts, seconds, first_seconds = packing.parcel.items, 0, 0.0, 0.0
        while (
            line.ready
            and (starts < share or seconds < least)
            and len(items) < MAX_PARCEL
            and packing.bytes < MAX_BYTES
        ):
            tasks = line.ready[0]
            task, estimate = tasks.start, self.estimate_for(tasks.start)
            is_ready = graph.state_of(task) == READY and task not in packing.tasks
            if (
                is_ready
                and starts
                and (starts >= GROWTH * estimate.samples or seconds + estimate.seconds > span)
            ):
                break
            line.size -= 1
            if len(tasks) > 1:
                line.ready[0] = tasks[1:]
            else:
                line.ready.popleft()
            if not is_ready:
                continue
            if not starts:
                first_seconds = estimate.seconds
            starts += 1
            seconds += estimate.seconds
            packing.add(task, chained=False)
            while len(items) < MAX_PARCEL and packing.bytes < MAX_BYTES and not line.cap:
                follower = self._follower(task, line)
                if follower is None or follower in packing.tasks:
                    break
                packing.add(task := follower, chained=True)
                estimate = self.estimate_for(task)
                seconds += estimate.seconds if estimate.samples else span
        if not items:
            return
        self._number += 1
        if not line.pool.shape.local:
            self._allowance.spend(pacing.PUBLISH, desk.now)
        needs_seconds = math.ceil(line.seconds or 1.5 * first_seconds)
        name = str(
            ParcelName(line.pool.name, desk.epoch, self._number, line.depth, *line.demand, needs_seconds)
        )
        line.unclaimed[name], self.line_of[name] = starts, line
        if line.cap:
            self._capped[line.capped_as].add(name)
        desk.record(Published(name, list(packing.tasks)))
        desk.do(Publish(name, packing.parcel))

    def _follower(self, task: int, line: ReadyQueue) -> int | None:
        """A task that waits for nothing but this one, and can take over its slot."""
        graph = self.graph
        node, replica = graph.node_of(task), task & REPLICA_MASK
        candidates = []
        for number in node.followers:
            other = graph.nodes[number]
            producers = (graph.named(need.producer) for need in other.group.needs if need.each)
            if not other.blockers and all(p is node or p.states[replica] == DONE for p in producers):
                candidates.append(other.first + replica)
        if node.waiters and len(node.states) == 1:
            numbers = [number for waiters in node.waiters.values() for number, _ in islice(waiters, 4)]
            for number in numbers:
                other = graph.nodes[number]
                # In this order, since a gather may have a great many needs.
                last = other.blockers == numbers.count(number) and len(other.states) == 1
                if last and not any(need.each for need in other.group.needs):
                    candidates.append(other.first)
        for candidate in candidates:
            if (
                graph.state_of(candidate) == WAITING
                and not graph.node_of(candidate).group.cap
                and self.desk.state.resources_of(candidate) == line.resources
            ):
                return candidate
        return None


class _Packing:
    """A parcel in the making, with all that its tasks need from their producers."""

    def __init__(self, desk: Desk, parcel: Parcel) -> None:
        self.graph, self.retry_states, self.parcel = desk.graph, desk.state.retry_states, parcel
        self.tasks: dict[int, None] = {}
        self.bytes = 0
        self._places: dict[int, int] = {}

    def add(self, task: int, chained: bool) -> None:
        node, groups = self.graph.node_of(task), self.parcel.groups
        place = self._places.setdefault(node.first, len(groups))
        if place == len(groups):
            groups.append(node.group)
            self.bytes += len(node.group.payload)
        item = TaskSpec(task, place, chained)
        if past := self.retry_states.get(task):
            item.attempt, item.restarts = past.attempts + 1, past.restarts
            item.in_place, item.discard_checkpoint = past.in_place, past.discard_checkpoint
            # A replayed parent keeps its folder: its children may be using files there.
            item.dirty = past.dirty and (past.discard_checkpoint or not node.has_children)
        if node.group.needs:
            self._add_inputs(item, node)
        self.tasks[task] = None
        self.parcel.items.append(item)

    def _add_inputs(self, item: TaskSpec, node: GraphNode) -> None:
        keys: list[Key] = []
        products: list[ProducedFile] = []
        skipped: list[str] = []
        for need in node.group.needs:
            if not need.each and (need.output != END or need.tolerant):
                keys.append((need.producer, need.output))
            producer = self.graph.named(need.producer)
            if not (producer.cause or (need.files and producer.sizes)):
                continue
            group, sizes = producer.group, producer.sizes or ()
            files = [(group.products.index(file), file) for file in need.files if file in group.products]
            for replica in [item.task & REPLICA_MASK] if need.each else range(len(producer.states)):
                if producer.states[replica] > DONE:
                    skipped.append(group.task_name(replica))
                elif producer.states[replica] == DONE and sizes:
                    for place, file in files:
                        if (size := sizes[replica * len(group.products) + place]) >= 0:
                            path = f"{group.task_folder(replica)}/{file}"
                            products.append(ProducedFile(producer.first + replica, path, size))
        values: dict[Key, Delivered] = {}
        while keys:
            key = keys.pop()
            if key not in values and (value := self.graph.value(key)):
                values[key] = value
                if isinstance(value, Value):
                    keys += value.needs
                    self.bytes += len(value.data)
        item.values, item.products, item.skipped = tuple(values.items()), tuple(products), tuple(skipped)
