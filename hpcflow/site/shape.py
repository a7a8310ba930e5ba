"""The kind of job that serves a task."""

from __future__ import annotations

from msgspec import Struct


class Shape(Struct, frozen=True, kw_only=True, omit_defaults=True, cache_hash=True):
    """What one runner holds. Tasks with equal shapes share runners. Zero means not stated."""

    queue: str = ""  # the partition or profile that `submitted_jobs` counts jobs in
    partition: str = ""  # a key of the site's partitions
    profile: str = ""  # a key of the site's profiles
    cpus: int = 1  # on each node
    memory: int = 0  # on each node
    gpus: int = 0  # on each node
    nodes: int = 1  # that the runner's tasks span
    ranks: int = 1  # in all, where the job is cut to one task's size
    packs: bool = False  # the runner fills this room with tasks; otherwise it runs one at a time
    local: bool = False  # beside the head, whatever the backend
    min_time: float = 0
    default_time: float = 0  # for a job whose tasks state no time
    max_time: float = 0
    submitted_jobs: int = 0  # this queue's own limit
    max_nodes: int = 1  # the most nodes that a job may take in order to hold a runner on each

    @property
    def cores(self) -> int:
        return self.cpus * self.nodes
