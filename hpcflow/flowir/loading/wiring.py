"""The graph of components: its order, and how replication flows through it."""

from __future__ import annotations

import graphlib
import re

from msgspec import Struct

from hpcflow.flowir.loading.document import Draft, Import
from hpcflow.flowir.loading.findings import Findings
from hpcflow.flowir.loading.settings import Settings
from hpcflow.flowir.loading.targets import Target, Targets
from hpcflow.flowir.loading.variables import Scope, Unresolved
from hpcflow.flowir.text import ITERATION, REPLICA
from hpcflow.graph.model import MAX_TASKS

REPLICATE = "workflowAttributes.replicate"


class Node(Struct, eq=False):
    draft: Draft
    targets: list[Target]
    replicate: int | None  # as it asks
    aggregates: bool
    sound: bool  # false if an error leaves its replicas or its references in doubt
    replicas: int | None = None  # as it gets


def counters_in(draft: Draft, replicated: bool) -> tuple[str, ...]:
    return (REPLICA,) * replicated + (ITERATION,) * bool(draft.loop)


def targets_of(draft: Draft, scope: Scope, targets: Targets) -> tuple[list[Target], bool]:
    """Those of its references that are valid, and whether all are."""
    found = []
    written = draft.fields["references"].value if "references" in draft.fields else []
    for item in written:
        try:
            found.append(targets.resolve(item, scope, draft.stage, draft.source))
        except Unresolved:
            continue
    return found, len(found) == len(written)


def wire(targets: Targets) -> dict[Draft, Node]:
    """Every component, producers first."""
    scopes, findings = targets.scopes, targets.scopes.findings
    nodes = {}
    for draft in targets.drafts.values():
        scope = scopes.component(draft.stage, draft.variables, counters_in(draft, replicated=True))
        settings = Settings(draft, scope)
        found, sound = targets_of(draft, scope, targets)
        replicate, aggregates = settings.get(REPLICATE), settings.get("workflowAttributes.aggregate", False)
        nodes[draft] = Node(draft, found, replicate, aggregates, sound and settings.sound)
    nodes = _in_order(nodes, findings)
    for node in nodes.values():
        _count_replicas(node, nodes, findings)
    _check_stages(nodes, findings)
    _check_task_names(nodes, findings)
    if (total := sum(node.replicas or 1 for node in nodes.values())) > MAX_TASKS:
        largest = max(nodes.values(), key=lambda node: node.replicas or 1).draft
        cause = f"the workflow has {total:,} tasks, and the limit is {MAX_TASKS:,}."
        findings.error(largest.where, cause, "Let each replica handle several items.")
    return nodes


def _in_order(nodes: dict[Draft, Node], findings: Findings) -> dict[Draft, Node]:
    needs: dict[Draft | Import, list[Draft | Import]] = {}
    for draft in sorted(nodes, key=lambda draft: draft.stage):
        producers = [target.producer for target in nodes[draft].targets if target.producer]
        # From outside, a reference waits for the whole loop.
        needs[draft] = [
            each.loop if each.loop and each.loop is not draft.loop else each for each in producers
        ]
        if draft.loop:
            needs.setdefault(draft.loop, []).append(draft)
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        names = " -> ".join(f"stage{each.stage}.{each.name}" for each in cycle[:20]) + " ..." * (
            len(cycle) > 20
        )
        findings.error(cycle[0].where, f"the references form a cycle: {names}.", "Remove one of them.")
        for node in nodes.values():
            node.sound = False
        return nodes
    # Depth first, so that the author's order stands wherever it can.
    ordered: dict[Draft | Import, None] = {}
    pending = list(reversed(needs))
    while pending:
        if waiting := [each for each in needs[pending[-1]] if each not in ordered]:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = None
    return {each: nodes[each] for each in ordered if isinstance(each, Draft)}


def _count_replicas(node: Node, nodes: dict[Draft, Node], findings: Findings) -> None:
    draft = node.draft
    producers = [nodes[target.producer] for target in node.targets if target.producer]
    counts = {producer.replicas: producer.draft.id for producer in producers if producer.replicas}
    node.sound = node.sound and all(producer.sound for producer in producers)
    if node.replicate:
        counts.setdefault(node.replicate, "its own replicate")
    if len(counts) > 1:
        sources = " and ".join(f"{count} from {name}" for count, name in counts.items())
        fix = "Make the counts equal, or aggregate one of the producers first."
        findings.error(draft.where, f"{draft.id} gets different numbers of replicas: {sources}.", fix)
    if node.replicate == 0 and not counts:
        findings.warn(draft.fields[REPLICATE].where, f"replicate is 0, so {draft.id} runs once, as in ST4SD.")
    if node.replicate and node.aggregates:
        findings.warn(draft.fields[REPLICATE].where, f"{draft.id} aggregates, so it is not replicated.")
    node.replicas = None if node.aggregates else next(iter(counts), None)


def _check_stages(nodes: dict[Draft, Node], findings: Findings) -> None:
    first_in = {draft.stage: draft for draft in reversed(nodes)}
    for stage, draft in first_in.items():
        if stage and stage - 1 not in first_in:
            cause = f"{draft.id} is in stage {stage}, but stage {stage - 1} has no components."
            findings.error(draft.where, cause, "Number the stages from 0, with no gaps.")


def _check_task_names(nodes: dict[Draft, Node], findings: Findings) -> None:
    """Find names like A1 beside a replicated A, without listing the replicas."""
    replicated = {(draft.stage, draft.name): node for draft, node in nodes.items() if node.replicas}
    for draft, node in nodes.items() if replicated else ():
        first_task = draft.name + ("0" if node.replicas else "")
        for cut in range(len(draft.name.rstrip("0123456789")), len(draft.name)):
            other, number = replicated.get((draft.stage, draft.name[:cut])), first_task[cut:]
            if other and re.fullmatch(r"0|[1-9]\d*", number) and int(number) < (other.replicas or 0):
                cause = f"stage{draft.stage}.{first_task} is also a replica of {other.draft.id}."
                findings.error(draft.where, cause, "Rename one of the two components.")
