"""A site's settings, with times in seconds and sizes in bytes. Zero means no limit, or not known."""

from __future__ import annotations

from msgspec import Struct


class Limits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    submitted_jobs: int = 0  # pending and running, each array element counted
    array_size: int = 0
    file_operations: int = 1000  # a second, for head and runners together


class Timing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    poll: float = 60  # between questions to the scheduler
    soonest_poll: float = 5  # the same, when a runner is silent or a job is overdue
    idle: float = 30  # how long a runner waits for work
    grace: float = 30  # how long a file may take to appear on another host
    heartbeat: float = 15  # between a busy runner's signs of life
    silence: float = 900  # a runner that is silent for this long is lost, even if its job is listed
    refusals: float = 600  # how long to retry refused submissions while the user has no job queued


class Site(Struct, kw_only=True, omit_defaults=True):
    name: str = ""
    backend: str = "fork"
    python: str = ""  # the Python to use on nodes; by default the head's
    limits: Limits = Limits()
    timing: Timing = Timing()
