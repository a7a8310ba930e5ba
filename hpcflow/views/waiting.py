"""Why work waits, in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from hpcflow.graph.model import REPLICA_MASK
from hpcflow.graph.values import Key
from hpcflow.site.placement import place
from hpcflow.state.run_state import JobState, RunState
from hpcflow.state.task_graph import DONE, PUBLISHED, READY, WAITING, GraphNode
from hpcflow.util.errors import InputError
from hpcflow.util.units import counted

MOST_PRODUCERS = 3
# By how Slurm's reason begins.
_MEANINGS = {
    "Priority": "other jobs are ahead",
    "Resources": "no nodes are free",
    "ReqNodeNotAvail": "its nodes are down or reserved",
    "Nodes required": "its nodes are down or reserved",
    "Reservation": "its reservation has not begun",
    "BeginTime": "it may not start yet",
    "JobHeld": "it is held",
    "JobArrayTaskLimit": "enough of its array is running",
    "PartitionDown": "the partition is down",
    "PartitionInactive": "the partition is closed",
    "Partition": "it asks for more than the partition allows",
    "Licenses": "no licence is free",
    "QOS": "a limit of your QOS is reached",
    "Assoc": "a limit of your account is reached",
}


def why_waiting(state: RunState, task: int, name_of: Callable[[GraphNode], str]) -> str:
    """What holds up a task that has not ended. Empty if nothing does."""
    graph = state.graph
    now, node = graph.state_of(task), graph.node_of(task)
    if now == WAITING:
        if node.unconfirmed:
            return "waits for its parent to be replayed"
        keys = (
            (need.producer, need.output)
            for need in node.group.needs
            if not need.each or graph.named(need.producer).states[task & REPLICA_MASK] < DONE
        )
        return _waits_for(state, keys, name_of)
    if now < DONE and task in state.blocked:
        return _waits_for(state, state.blocked[task].keys or state.watches[task].keys, name_of)
    return _why_queued(state, task) if now in (READY, PUBLISHED) else ""


def _waits_for(state: RunState, keys: Iterable[Key], name_of: Callable[[GraphNode], str]) -> str:
    graph = state.graph
    names: dict[str, None] = {}
    pending, seen = list(keys)[::-1], set()
    while pending and len(names) <= MOST_PRODUCERS:
        key = pending.pop()
        if key in seen or key[0] not in graph.numbers:
            continue
        seen.add(key)
        if (value := graph.value(key)) is None:
            names[name_of(graph.named(key[0]))] = None
        else:  # it may hold promises
            pending += getattr(value, "needs", ())
    more = ", ..." if len(names) > MOST_PRODUCERS else ""
    return f"waits for {', '.join(list(names)[:MOST_PRODUCERS])}{more}" if names else ""


def _why_queued(state: RunState, task: int) -> str:
    site, slots = state.settings.site, state.settings.slots
    resources, group = state.resources_of(task), state.graph.node_of(task).group
    if state.stopping:
        return "the run is stopping"
    capped = f"at most {group.cap:,} may run at once" if group.cap else ""
    if resources.local or site.capabilities.one_host:
        return capped or "waits for a free core" + (f" (-j {slots})" if slots and not resources.local else "")
    try:
        shape = place(site, resources)
    except InputError as error:
        return error.problems[0].cause
    jobs = remote_jobs(state)
    own = [job for job in jobs if state.arrays[job.token].shape == shape]
    reasons = []
    if pending := Counter(job.reason for job in own if job.state == "pending"):
        reason = pending.most_common(1)[0][0]
        reasons.append(f"{counted(pending.total(), 'job')} in the queue{_explained(reason)}")
    in_queue = sum(state.arrays[job.token].shape.queue == shape.queue for job in jobs)
    cores = sum(state.arrays[job.token].shape.cores * state.arrays[job.token].runners for job in jobs)
    if 0 < site.limits.submitted_jobs <= len(jobs):
        reasons.append(f"the submit limit of {counted(site.limits.submitted_jobs, 'job')} is reached")
    elif 0 < shape.submitted_jobs <= in_queue:
        reasons.append(f"{shape.queue}'s submit limit of {counted(shape.submitted_jobs, 'job')} is reached")
    elif state.refusal:
        reasons.append("the scheduler takes no more jobs for now")
    elif 0 < slots < cores + shape.cores:
        reasons.append(f"-j {slots} allows no more cores")
    fallback = f"waits for room in {counted(len(own), 'running job')}" if own else "no job is submitted yet"
    return "; ".join(filter(None, [*reasons, capped])) or fallback


def _explained(reason: str) -> str:
    if reason in ("", "None"):
        return ""
    meaning = next((words for start, words in _MEANINGS.items() if reason.startswith(start)), "")
    return f": {meaning} ({reason})" if meaning else f": {reason}"


def remote_jobs(state: RunState) -> list[JobState]:
    """The jobs that the scheduler holds."""
    return [
        job
        for job in state.jobs.values()
        if not state.arrays[job.token].shape.local
        and (job.departed < state.arrays[job.token].runners or not state.ended)
    ]
