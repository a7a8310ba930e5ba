"""Growing the graph, and revising it when a parent is replayed or the workflow was edited."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from hpcflow.graph.model import MAX_TASKS, REPLICA_MASK, Group
from hpcflow.graph.values import END, Missing
from hpcflow.site.model import Site
from hpcflow.site.placement import tailor
from hpcflow.state.retries import Past
from hpcflow.state.tasks import CANCELLED, DONE, FAILED, NO_PARENT, SKIPPED, WAITING, Node, TaskGraph


class GrowthError(Exception):
    """A parent asked for children that cannot be added."""


class Reviser:
    """Changes the graph in place. Its indexes are made on first need, since most runs need none."""

    def __init__(self, graph: TaskGraph, pasts: dict[int, Past]) -> None:
        self.graph, self.pasts = graph, pasts
        self.changes: list[tuple[str, str]] = []  # news for the user: what runs again, and why
        self.needs_rebuild = False
        self._indexed = 0
        self._children: dict[int, list[Node]] = {}
        self._consumers: dict[str, list[Node]] = {}

    def create(self, groups: Sequence[Group], parent: int) -> None:
        graph = self.graph
        if len(groups) > 1 or groups[0].needs or graph.size + groups[0].count > MAX_TASKS:
            self._check(groups)
        added = []
        for group in groups:
            if group.name not in graph.numbers:
                added.append(graph.add(group, parent))
                continue
            node = graph.named(group.name)
            if node.unconfirmed or node.retired:
                self._confirm(node, group)
                added.append(node)
            elif node.group.fingerprint != group.fingerprint or node.parent != parent:
                self.needs_rebuild = True  # to arm what was added
                raise GrowthError(
                    f"it was replayed, and created {group.name} with other inputs or code than before.\n"
                    "  Make it do the same each time, for instance by seeding its random numbers.\n"
                    "  To accept the difference and run again what it affects: hpcflow resume --update"
                )
        if not self.needs_rebuild:
            for node in added:
                graph.arm(node)

    def update(self, groups: Sequence[Group]) -> None:
        """Take up an edited workflow."""
        known = set(self.graph.numbers)
        for node in self.children_of(NO_PARENT):
            node.unconfirmed = True
        self.needs_rebuild = True
        self.create(groups, NO_PARENT)
        self.changes += [
            (group.name, "new") for group in groups if group.name not in known and not group.hidden
        ]
        self.retire_unconfirmed(NO_PARENT)
        for node in self.children_of(NO_PARENT):
            # A root may read anything, such as a folder's listing, so only a replay can tell.
            if node.group.grows and not node.retired and not self.consumers_of(node):
                self.reset(node, range(len(node.states)), "replayed, to see which children have changed")

    def change_site(self, old: Site, new: Site) -> None:
        """Run again what the site's rules now give other software."""
        for node in self.graph.nodes if old.tasks != new.tasks else ():
            before, after = (tailor(site, node.group.name, node.group.resources) for site in (old, new))
            if before.surroundings != after.surroundings:
                self.rerun(self.graph.tasks_of(node), "its software changed")

    def reopen(self) -> None:
        """Give another chance to all that failed or was cancelled, unless it was excused."""
        graph, reopened = self.graph, {}
        for task in graph.tasks_in(FAILED, CANCELLED):
            node = graph.node_of(task)
            if not node.excused:
                reopened[node.number] = node
                node.states[task & REPLICA_MASK] = WAITING
                if past := self.pasts.get(task):
                    self.pasts[task] = Past(past.attempts, dirty=True, resources=past.resources)
        for node in reopened.values():
            if node.parent == NO_PARENT:
                continue
            parent = graph.node_of(node.parent)
            if parent.group.hidden and graph.state_of(node.parent) == DONE:
                self._put_back(parent, node.parent & REPLICA_MASK)  # its control flow has more to do
            if graph.state_of(node.parent) == WAITING:
                # With nothing finished at stake, the replay may define it anew, or drop it.
                node.unconfirmed |= not any(self._has_run(node, r) for r in range(len(node.states)))
        self.needs_rebuild = True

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
            self._put_back(self.graph.node_of(task), task & REPLICA_MASK)
            self.changes.append((self.graph.name_of(task), "its output has gone"))

    def reset(self, node: Node, replicas: Iterable[int], why: str) -> None:
        work = [(node, replicas, why)]
        while work:
            node, replicas, why = work.pop()
            # A task that never ran is passed over, and so ends the walk.
            changed = [r for r in replicas if r < len(node.states) and self._has_run(node, r)]
            if not changed or node.retired:
                continue
            for replica in changed:
                self._put_back(node, replica)
                for child in self.children_of(node.first + replica):
                    child.unconfirmed = True
            node.values.clear()
            node.read = node.excused = False
            if not node.group.hidden:
                whole = len(changed) == len(node.states)
                names = [node.group.name] if whole else map(node.group.task_name, changed)
                self.changes += [(name, why) for name in names]
            work += self._downstream(node, changed)

    def retire_unconfirmed(self, parent: int) -> None:
        """Drop the children that a replayed parent no longer creates."""
        for child in self.children_of(parent):
            if child.unconfirmed and not child.retired:
                for node in self.family_of(child):
                    for replica in range(len(node.states)):
                        self._put_back(node, replica)
                    node.states[:] = bytes([SKIPPED]) * len(node.states)
                    node.retired, node.unconfirmed = True, False
                    node.values = {END: Missing(node.group.name, "cancelled", "no longer in the workflow")}

    def children_of(self, task: int) -> list[Node]:
        self._index()
        return self._children.get(task, [])

    def consumers_of(self, node: Node) -> list[Node]:
        self._index()
        name = node.group.name
        return [c for c in self._consumers.get(name, ()) if any(n.producer == name for n in c.group.needs)]

    def family_of(self, node: Node) -> Iterator[Node]:
        """A group and all its descendants."""
        family = [node]
        while family:
            yield (node := family.pop())
            if node.group.grows:
                for task in self.graph.tasks_of(node):
                    family += self.children_of(task)

    def _check(self, groups: Sequence[Group]) -> None:
        new = {group.name: group.count for group in groups if group.name not in self.graph.numbers}
        if self.graph.size + sum(new.values()) > MAX_TASKS:
            raise GrowthError(f"the run would have more than {MAX_TASKS:,} tasks.")
        for group in groups:
            for need in group.needs:
                if need.producer not in self.graph.numbers and need.producer not in new:
                    raise GrowthError(f"{group.name} needs {need.producer}, which is not part of this run.")

    def _confirm(self, node: Node, group: Group) -> None:
        old, node.group, node.unconfirmed = node.group, group, False
        if group.needs != old.needs:
            self._index_needs(node)
        if group.resources != old.resources:
            for task in self.graph.tasks_of(node):
                if task in self.pasts:
                    self.pasts[task].resources = None
        if group.products != old.products or group.count != old.count:
            node.sizes = None
        if node.retired:
            node.retired, node.states = False, bytearray(group.count)
            node.values.clear()
            self.needs_rebuild = True
        elif _identity(group) != _identity(old):
            self.reset(node, range(len(node.states)), "its command, code or inputs changed")
        if group.count != len(node.states):
            self._resize(node)

    def _resize(self, node: Node) -> None:
        before, count = len(node.states), node.group.count
        for replica in range(count, before):
            self._put_back(node, replica)
        node.states = node.states[:count].ljust(count, bytes([WAITING]))
        self.needs_rebuild = True
        if count > before:
            self.changes.append((node.group.name, f"{count - before:,} new replicas"))
        for consumer, replicas, why in self._downstream(node, []):
            self.reset(consumer, replicas, why)

    def _downstream(self, node: Node, replicas: list[int]) -> Iterator[tuple[Node, Iterable[int], str]]:
        name = node.group.name
        for consumer in self.consumers_of(node):
            needs = [need for need in consumer.group.needs if need.producer == name and not need.control]
            if needs:
                each = all(need.each for need in needs)
                yield consumer, replicas if each else range(len(consumer.states)), f"it follows {name}"

    def _has_run(self, node: Node, replica: int) -> bool:
        if node.states[replica] >= DONE:
            return True
        # It was interrupted, or failed and was reopened, after it had given out values or children.
        children = self.children_of(node.first + replica) if node.group.grows else ()
        return any(name != END for name in node.values) or any(
            not (c.unconfirmed or c.retired) for c in children
        )

    def _put_back(self, node: Node, replica: int) -> None:
        task = node.first + replica
        attempts = self.pasts[task].attempts if task in self.pasts else 0
        if attempts or node.states[replica] == DONE:
            self.pasts[task] = Past(attempts + (node.states[replica] == DONE), dirty=True, anew=True)
        node.states[replica] = WAITING
        self.needs_rebuild = True

    def _index(self) -> None:
        for node in self.graph.nodes[self._indexed :]:
            self._children.setdefault(node.parent, []).append(node)
            self._index_needs(node)
        self._indexed = len(self.graph.nodes)

    def _index_needs(self, node: Node) -> None:
        for producer in {need.producer for need in node.group.needs}:
            self._consumers.setdefault(producer, []).append(node)


def _identity(group: Group) -> tuple[object, ...]:
    return group.fingerprint, group.stamp, group.resources.surroundings, group.folder, group.replicas is None
