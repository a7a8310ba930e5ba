"""Whether an attempt that did not succeed is followed by another, by cause."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from hpcflow.errors import InputError
from hpcflow.graph.context import Outcome
from hpcflow.graph.resources import Resources
from hpcflow.instance.journal import Settings
from hpcflow.site import placement
from hpcflow.site.model import Site
from hpcflow.units import GIB

MAX_LOSSES = 5  # in a row, without a new checkpoint
MAX_GROWTHS = 3  # doublings of memory or time
MAX_REBUILDS = 20  # of purged inputs


class Past(Struct, omit_defaults=True, gc=False):
    """A task's earlier attempts. Most tasks have none, and no `Past`."""

    attempts: int = 0
    failures: int = 0
    losses: int = 0
    timeouts: int = 0
    overflows: int = 0  # of memory
    rebuilds: int = 0
    restarts: int = 0
    in_place: bool = False
    dirty: bool = False
    anew: bool = False  # its checkpoint belongs to an earlier definition
    checkpoint: str = ""
    resources: Resources | None = None  # if they have grown
    outlasted: float = 0  # the longest that it ran before its job ended
    outcome: Outcome | None = None  # the last one


def deserves_retry(past: Past, outcome: Outcome, resources: Resources, settings: Settings) -> bool:
    """Charge a failed attempt to the budget for its cause."""
    if outcome.reason == "lost":
        past.losses += 1
        return past.losses <= MAX_LOSSES
    if outcome.reason == "input":
        past.rebuilds += 1
        return past.rebuilds <= MAX_REBUILDS
    if outcome.then == "fail":
        return False
    if outcome.reason in ("time", "memory"):
        in_time = outcome.reason == "time"
        past.timeouts += in_time
        past.overflows += not in_time
        if (past.timeouts if in_time else past.overflows) <= MAX_GROWTHS:
            grown = _grow(resources, in_time, settings)
            past.resources = grown or past.resources
            # At the site's cap, a task that keeps checkpoints still gains from another turn.
            if grown or (in_time and past.checkpoint):
                return True
    past.failures += 1
    return past.failures <= (settings.retries if resources.retries is None else resources.retries)


def _grow(resources: Resources, in_time: bool, settings: Settings) -> Resources | None:
    """Up to twice as much of the one resource that ran out, as far as the site allows."""
    on_cluster = not (resources.local or settings.site.backend == "fork")
    memory = max(resources.memory_bytes, _granted(settings.site, resources) if on_cluster else 0)
    if not (resources.seconds if in_time else memory):
        return None
    for percent in range(200, 100, -5):
        if in_time:
            grown = replace(resources, time=resources.seconds * percent / 100)
        else:
            grown = replace(resources, memory=memory * percent // 100)
        try:
            if on_cluster:
                placement.place(settings.site, grown)
        except InputError:
            continue
        return grown
    return None


def _granted(site: Site, resources: Resources) -> int:
    """The memory that a task had, which may be more than it asked for."""
    shape = placement.place(site, resources)
    if shape.memory:
        return shape.memory * resources.cores // shape.cpus if shape.packs else shape.memory
    return (placement.settings(site, shape.partition, shape.profile).default_memory or GIB) * shape.cpus
