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
        self._consumers: dict[str, dict[int, bool]] = {}  # and whether replica by replica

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
                added += self._confirm(node, group)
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
            if node.group.grows and not node.retired and not any(self.consumers_of(node)):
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
        excused = {node.number for node in graph.nodes if node.cause and graph.is_excused(node)}
        for task in graph.tasks_in(FAILED, CANCELLED):
            node = graph.node_of(task)
            if node.number not in excused:
                reopened[node.number] = node
                node.states[task & REPLICA_MASK] = WAITING
                if past := self.pasts.get(task):
                    self.pasts[task] = Past(
                        past.attempts, dirty=True, anew=past.anew, resources=past.resources
                    )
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
            node = self.graph.node_of(task)
            self._put_back(node, task & REPLICA_MASK)
            self.pasts[task].anew = False
            node.values.clear()
            self.changes.append((self.graph.name_of(task), "its output has gone"))

    def reset(self, node: Node, replicas: Iterable[int], why: str) -> None:
        work = [(node, replicas, why)]
        while work:
            node, replicas, why = work.pop()
            changed = []
            for replica in replicas:
                if replica < len(node.states) and self._has_run(node, replica):
                    changed.append(replica)
                elif past := self.pasts.get(node.first + replica):
                    past.anew = True  # nothing was built on it, but it may have left a checkpoint
            if not changed or node.retired:
                continue
            for replica in changed:
                self._put_back(node, replica)
                self._suspend(self.children_of(node.first + replica))
            node.values.clear()
            node.diverged = node.excused = node.called_off = False
            if not node.group.hidden:
                whole = len(changed) == len(node.states)
                names = [node.group.name] if whole else map(node.group.task_name, changed)
                self.changes += [(name, why) for name in names]
            work += self._downstream(node, changed)

    def _suspend(self, children: list[Node]) -> None:
        """Nothing below a parent that is to be replayed may start, until the replay has confirmed it."""
        family = list(children)
        while family:
            node = family.pop()
            if not (node.unconfirmed or node.retired):
                node.unconfirmed = self.needs_rebuild = True
                family += self._all_children(node)
            if node.called_off:  # the replay must cancel it again
                node.excused = False

    def retire_unconfirmed(self, parent: int) -> None:
        """Drop the children that a replayed parent no longer creates."""
        for child in self.children_of(parent):
            if child.unconfirmed and not child.retired:
                for node in self.family_of(child):
                    for replica in range(len(node.states)):
                        self._put_back(node, replica)
                    node.states[:] = bytes([SKIPPED]) * len(node.states)
                    node.retired, node.unconfirmed, self.needs_rebuild = True, False, True
                    node.values = {END: Missing(node.group.name, "cancelled", "no longer in the workflow")}

    def children_of(self, task: int) -> list[Node]:
        self._index()
        return self._children.get(task, [])

    def consumers_of(self, node: Node) -> Iterator[Node]:
        return (consumer for consumer, _, _ in self._downstream(node, []))

    def family_of(self, node: Node) -> Iterator[Node]:
        """A group and all its descendants."""
        family = [node]
        while family:
            yield (node := family.pop())
            family += self._all_children(node)

    def _all_children(self, node: Node) -> list[Node]:
        tasks = self.graph.tasks_of(node) if node.fertile else ()
        return [child for task in tasks for child in self.children_of(task)]

    def _check(self, groups: Sequence[Group]) -> None:
        new = {group.name: group.count for group in groups if group.name not in self.graph.numbers}
        if self.graph.size + sum(new.values()) > MAX_TASKS:
            raise GrowthError(f"the run would have more than {MAX_TASKS:,} tasks.")
        for group in groups:
            for need in group.needs:
                if need.producer not in self.graph.numbers and need.producer not in new:
                    raise GrowthError(f"{group.name} needs {need.producer}, which is not part of this run.")

    def _confirm(self, node: Node, group: Group) -> list[Node]:
        """Take up a child's definition from its parent's replay. Returns the groups that may now go on."""
        self._index()
        for need in node.group.needs:
            self._consumers.get(need.producer, {}).pop(node.number, None)
        old, node.group = node.group, group
        self._index_needs(node)
        if group.resources != old.resources:
            for task in self.graph.tasks_of(node):
                if task in self.pasts:
                    self.pasts[task].resources = None
        if group.products != old.products or group.count != old.count:
            node.sizes = None
        if node.retired:
            node.retired, node.states, node.open = False, bytearray(group.count), group.count
            node.values.clear()
            self.needs_rebuild = True
        elif _identity(group) != _identity(old):
            self.reset(node, range(len(node.states)), "its command, code or inputs changed")
        if group.count != len(node.states):
            self._resize(node)
        confirmed = [node]
        for each in confirmed:
            each.unconfirmed = False
            if not each.open:  # it will not be replayed, so its children stand
                confirmed += (child for child in self._all_children(each) if child.unconfirmed)
        return confirmed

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
        why = "an input has changed" if node.group.hidden else f"it follows {node.group.name}"
        self._index()
        for number, each in self._consumers.get(node.group.name, {}).items():
            consumer = self.graph.nodes[number]
            yield consumer, replicas if each else range(len(consumer.states)), why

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
        if node.unconfirmed and not node.retired:
            self.graph.unend(task)  # spares a walk of the whole graph for each child that has changed
        else:
            node.states[replica] = WAITING
            node.open = node.open or 1  # the rebuild will count
            self.needs_rebuild = True

    def _index(self) -> None:
        for node in self.graph.nodes[self._indexed :]:
            self._children.setdefault(node.parent, []).append(node)
            self._index_needs(node)
        self._indexed = len(self.graph.nodes)

    def _index_needs(self, node: Node) -> None:
        for need in node.group.needs:
            if not need.control:
                consumers = self._consumers.setdefault(need.producer, {})
                consumers[node.number] = need.each and consumers.get(node.number, True)


def _identity(group: Group) -> tuple[object, ...]:
    return group.fingerprint, group.stamp, group.resources.surroundings, group.folder, group.replicas is None
