"""Adding groups to the graph, and deciding which finished tasks must run again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from hpcflow.graph.model import MAX_TASKS, REPLICA_MASK, Group
from hpcflow.graph.values import END, Missing
from hpcflow.instance.migration.records import keeps_cancellations
from hpcflow.site.model import Site
from hpcflow.site.placement import apply_site_rules
from hpcflow.state.retries import RetryState
from hpcflow.state.task_graph import (
    CANCELLED,
    DONE,
    FAILED,
    NO_PARENT,
    SKIPPED,
    WAITING,
    GraphNode,
    TaskGraph,
)


class GrowthError(Exception):
    """A parent asked for children that cannot be added."""


class Invalidator:
    """Takes up new or changed definitions of groups, and puts the tasks that they outdate back to WAITING.

    Its indexes of children and consumers are made on first use, since most runs need none.
    """

    def __init__(
        self, graph: TaskGraph, retry_states: dict[int, RetryState], format: Callable[[], int]
    ) -> None:
        self._format = format
        self.graph, self.retry_states = graph, retry_states
        self.changes: list[tuple[str, str]] = []  # for the user: what runs again, and why
        self._needs_rebuild = False
        self._indexed = 0
        self._children: dict[int, list[GraphNode]] = {}
        self._consumers: dict[str, dict[int, bool]] = {}  # and whether replica by replica

    def rebuild_if_needed(self) -> None:
        """Have the graph work out anew who waits for what, if tasks were put back since it last did."""
        if self._needs_rebuild:
            self._needs_rebuild = False
            self.graph.rebuild()

    def create(self, groups: Sequence[Group], parent: int) -> None:
        """Add a parent's children. One that an earlier attempt created must be the same as then."""
        graph = self.graph
        if len(groups) > 1 or groups[0].needs or graph.size + groups[0].count > MAX_TASKS:
            self._check(groups)
        added = []
        for group in groups:
            if group.name not in graph.numbers:
                added.append(graph.add(group, parent))
                continue
            node = graph.named(group.name)
            if node.unconfirmed or node.removed:
                added += self._confirm(node, group)
            elif node.group.fingerprint != group.fingerprint or node.parent != parent:
                self._needs_rebuild = True  # so that the groups added so far wait for their needs
                raise GrowthError(
                    f"it was replayed, and created {group.name} with other inputs or code than before.\n"
                    "  Make it do the same each time, for instance by seeding its random numbers.\n"
                    "  To accept the difference and run again what it affects: hpcflow resume --update"
                )
        if not self._needs_rebuild:
            for node in added:
                graph.await_needs(node)

    def update(self, groups: Sequence[Group]) -> None:
        """Take up an edited workflow."""
        known = set(self.graph.numbers)
        for node in self.children_of(NO_PARENT):
            node.unconfirmed = True
        self._needs_rebuild = True
        self.create(groups, NO_PARENT)
        self.changes += [
            (group.name, "new") for group in groups if group.name not in known and not group.hidden
        ]
        self.remove_unconfirmed(NO_PARENT)
        for node in self.children_of(NO_PARENT):
            # A root may read anything, such as a folder's listing, so only a replay can tell.
            if node.group.grows and not node.removed and not any(self.consumers_of(node)):
                self.reset(node, range(len(node.states)), "replayed, to see which children have changed")

    def change_site(self, old: Site, new: Site) -> None:
        """Run again what the site's rules now give other software."""
        for node in self.graph.nodes if old.tasks != new.tasks else ():
            before, after = (
                apply_site_rules(site, node.group.name, node.group.resources) for site in (old, new)
            )
            if before.surroundings != after.surroundings:
                self.rerun(self.graph.tasks_of(node), "its software changed")

    def reopen(self) -> None:
        """Give another chance to all that failed or was cancelled, unless its failure is allowed."""
        graph, reopened = self.graph, {}
        failure_allowed = {
            node.number for node in graph.nodes if node.cause and graph.is_failure_allowed(node)
        }
        for task in graph.tasks_in(FAILED, CANCELLED):
            node = graph.node_of(task)
            if node.number not in failure_allowed:
                reopened[node.number] = node
                node.states[task & REPLICA_MASK] = WAITING
                if retry := self.retry_states.get(task):
                    self.retry_states[task] = RetryState(
                        retry.attempts,
                        dirty=True,
                        discard_checkpoint=retry.discard_checkpoint,
                        resources=retry.resources,
                    )
        for node in reopened.values():
            if node.parent == NO_PARENT:
                continue
            parent = graph.node_of(node.parent)
            if parent.group.hidden and graph.state_of(node.parent) == DONE:
                self._make_waiting(parent, node.parent & REPLICA_MASK)  # its control flow has more to do
            if graph.state_of(node.parent) == WAITING:
                # With nothing finished at stake, the replay may define it anew, or drop it.
                node.unconfirmed |= not any(self._has_run(node, r) for r in range(len(node.states)))
        self._needs_rebuild = True

    def rerun(self, tasks: Iterable[int], cause: str) -> None:
        """Run tasks again, with all that follows them and the parents that may have read them."""
        met = {NO_PARENT}
        for task in tasks:
            why = cause
            while task not in met:
                met.add(task)
                node = self.graph.node_of(task)
                self.reset(node, [task & REPLICA_MASK], why)
                task, why = node.parent, f"replayed, as the parent of {self.graph.name_of(task)}"

    def remake(self, task: int) -> None:
        """Run a finished task again for the sake of its files. What was built on them stays."""
        if self.graph.state_of(task) == DONE:
            node = self.graph.node_of(task)
            self._make_waiting(node, task & REPLICA_MASK)
            self.retry_states[task].discard_checkpoint = False
            node.values.clear()
            self.changes.append((self.graph.name_of(task), "its output has gone"))

    def discard_outputs(self, node: GraphNode) -> None:
        """Forget a group's outputs, which no task has used yet, and have their consumers wait again."""
        node.values.clear()
        self.graph.revised.append(node.group.name)
        self._needs_rebuild = True

    def reset(self, node: GraphNode, replicas: Iterable[int], why: str) -> None:
        """Put those of a group's tasks that have run back to WAITING, and so all that consumed them."""
        work = [(node, replicas, why)]
        while work:
            node, replicas, why = work.pop()
            changed = []
            for replica in replicas:
                if replica < len(node.states) and self._has_run(node, replica):
                    changed.append(replica)
                elif retry := self.retry_states.get(node.first + replica):
                    retry.discard_checkpoint = (
                        True  # nothing was built on it, but it may have left a checkpoint
                    )
            if not changed or node.removed:
                continue
            for replica in changed:
                self._make_waiting(node, replica)
                self._suspend(self.children_of(node.first + replica))
            node.values.clear()
            node.outputs_diverged, node.failure_allowed, node.cancelled_by = False, False, None
            if not node.group.hidden:
                whole = len(changed) == len(node.states)
                names = [node.group.name] if whole else map(node.group.task_name, changed)
                self.changes += [(name, why) for name in names]
            work += self._downstream(node, changed)

    def _suspend(self, children: list[GraphNode]) -> None:
        """Mark the descendants of a parent that is to be replayed, so that none starts until confirmed."""
        family = list(children)
        while family:
            node = family.pop()
            if not (node.unconfirmed or node.removed):
                node.unconfirmed = self._needs_rebuild = True
                family += self._all_children(node)
            if node.cancelled_by is not None:  # the replay must cancel it again
                node.failure_allowed = False

    def remove_unconfirmed(self, parent: int) -> None:
        """Drop the children that a replayed parent no longer creates."""
        for child in self.children_of(parent):
            if child.unconfirmed and not child.removed:
                for node in self.family_of(child):
                    for replica in range(len(node.states)):
                        self._make_waiting(node, replica)
                    node.states[:] = bytes([SKIPPED]) * len(node.states)
                    node.removed, node.unconfirmed, self._needs_rebuild = True, False, True
                    node.values = {END: Missing(node.group.name, "cancelled", "no longer in the workflow")}

    def children_of(self, task: int) -> list[GraphNode]:
        self._index()
        return self._children.get(task, [])

    def consumers_of(self, node: GraphNode) -> Iterator[GraphNode]:
        return (consumer for consumer, _, _ in self._downstream(node, []))

    def family_of(self, node: GraphNode) -> Iterator[GraphNode]:
        """A group and all its descendants."""
        family = [node]
        while family:
            yield (node := family.pop())
            family += self._all_children(node)

    def _all_children(self, node: GraphNode) -> list[GraphNode]:
        tasks = self.graph.tasks_of(node) if node.has_children else ()
        return [child for task in tasks for child in self.children_of(task)]

    def _check(self, groups: Sequence[Group]) -> None:
        new = {group.name: group.count for group in groups if group.name not in self.graph.numbers}
        if self.graph.size + sum(new.values()) > MAX_TASKS:
            raise GrowthError(f"the run would have more than {MAX_TASKS:,} tasks.")
        for group in groups:
            for need in group.needs:
                if need.producer not in self.graph.numbers and need.producer not in new:
                    raise GrowthError(f"{group.name} needs {need.producer}, which is not part of this run.")

    def _confirm(self, node: GraphNode, group: Group) -> list[GraphNode]:
        """Take up a child's definition from its parent's replay. Returns the groups that may now go on."""
        self._index()
        for need in node.group.needs:
            self._consumers.get(need.producer, {}).pop(node.number, None)
        old, node.group = node.group, group
        self._index_needs(node)
        if group.resources != old.resources:
            for task in self.graph.tasks_of(node):
                if task in self.retry_states:
                    self.retry_states[task].resources = None
        if group.products != old.products or group.count != old.count:
            node.sizes = None
        if node.removed:
            node.removed, node.states, node.open = False, bytearray(group.count), group.count
            node.values.clear()
            self._needs_rebuild = True
        elif _identity(group) != _identity(old):
            self.reset(node, range(len(node.states)), "its command, code or inputs changed")
        if group.count != len(node.states):
            self._resize(node)
        confirmed = [node]
        for each in confirmed:
            each.unconfirmed = False
            # A cancellation stands if the task that asked for it is not replayed.
            if each.cancelled_by is not None and keeps_cancellations(self._format()):
                each.failure_allowed |= self.graph.state_of(each.cancelled_by) == DONE
            if not each.open:  # it will not be replayed, so its children stand
                confirmed += (child for child in self._all_children(each) if child.unconfirmed)
        return confirmed

    def _resize(self, node: GraphNode) -> None:
        """Take up a new number of replicas. Consumers of the whole group then run again."""
        before, count = len(node.states), node.group.count
        for replica in range(count, before):
            self._make_waiting(node, replica)
        node.states = node.states[:count].ljust(count, bytes([WAITING]))
        self._needs_rebuild = True
        if count > before:
            self.changes.append((node.group.name, f"{count - before:,} new replicas"))
        for consumer, replicas, why in self._downstream(node, []):
            self.reset(consumer, replicas, why)

    def _downstream(
        self, node: GraphNode, replicas: list[int]
    ) -> Iterator[tuple[GraphNode, Iterable[int], str]]:
        """Each consumer of a group, those of its replicas that read `replicas`, and a reason to show."""
        why = "an input has changed" if node.group.hidden else f"it follows {node.group.name}"
        self._index()
        for number, each in self._consumers.get(node.group.name, {}).items():
            consumer = self.graph.nodes[number]
            yield consumer, replicas if each else range(len(consumer.states)), why

    def _has_run(self, node: GraphNode, replica: int) -> bool:
        """Whether other tasks may depend on what a task has done so far."""
        if node.states[replica] >= DONE:
            return True
        # It was interrupted, or failed and was reopened, after it had given out values or children.
        children = self.children_of(node.first + replica) if node.group.grows else ()
        return any(name != END for name in node.values) or any(
            not (c.unconfirmed or c.removed) for c in children
        )

    def _make_waiting(self, node: GraphNode, replica: int) -> None:
        task = node.first + replica
        attempts = self.retry_states[task].attempts if task in self.retry_states else 0
        if attempts or node.states[replica] == DONE:
            self.retry_states[task] = RetryState(
                attempts + (node.states[replica] == DONE), dirty=True, discard_checkpoint=True
            )
        if node.unconfirmed and not node.removed:
            self.graph.reopen_task(task)  # spares a walk of the whole graph for each child that has changed
        else:
            node.states[replica] = WAITING
            node.open = node.open or 1  # the rebuild will count
            self._needs_rebuild = True

    def _index(self) -> None:
        for node in self.graph.nodes[self._indexed :]:
            self._children.setdefault(node.parent, []).append(node)
            self._index_needs(node)
        self._indexed = len(self.graph.nodes)

    def _index_needs(self, node: GraphNode) -> None:
        for need in node.group.needs:
            if not need.control:
                consumers = self._consumers.setdefault(need.producer, {})
                consumers[node.number] = need.each and consumers.get(node.number, True)


def _identity(group: Group) -> tuple[object, ...]:
    """The parts of a definition whose change outdates a group's results."""
    return group.fingerprint, group.stamp, group.resources.surroundings, group.folder, group.replicas is None
