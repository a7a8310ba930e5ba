"""What the head's core asks its driver to do."""

from __future__ import annotations

from typing import NamedTuple

from hpcflow.backend import JobKey
from hpcflow.instance.messages import Message, Parcel, RunnerConfig


class Publish(NamedTuple):
    name: str
    parcel: Parcel


class Withdraw(NamedTuple):
    """Claim a parcel back. Answered by `HeadCore.withdrawn`, unless a runner was quicker."""

    name: str


class Discard(NamedTuple):
    """Remove the file of a parcel that its claimant has read."""

    name: str
    claimant: str


class Send(NamedTuple):
    """Append a message to a runner's inbox."""

    runner: str
    message: Message


class Submit(NamedTuple):
    """Submit the array that was recorded under `token`. Answered by `HeadCore.submitted`."""

    token: str
    config: RunnerConfig
    avoid: tuple[str, ...]  # nodes


class Poll(NamedTuple):
    """List the jobs on the cluster, or the `local` ones beside the head. Answered by `HeadCore.polled`."""

    local: bool


class Cancel(NamedTuple):
    """Cancel jobs. Answered by `HeadCore.cancel_failed` if the scheduler gives no answer."""

    local: bool
    ids: list[str]
    pending_only: bool


class Audit(NamedTuple):
    """Gather the last evidence before runners are declared lost. Answered by `HeadCore.audited`.

    That is: read these logs and any new ones to their ends, list the parcels, and ask why these jobs ended.
    """

    runners: list[str]
    jobs: dict[JobKey, str]


Instruction = Publish | Withdraw | Discard | Send | Submit | Poll | Cancel | Audit
