"""What the parts of the head's core share: the state, the time, and the decisions of this turn."""

from __future__ import annotations

from typing import NamedTuple

from hpcflow.backend import JobKey
from hpcflow.instance import timing as pacing
from hpcflow.instance.journal import Ending, Record, Stopping
from hpcflow.instance.messages import Leave, Message, Parcel, RunnerConfig
from hpcflow.state.apply import apply
from hpcflow.state.run_state import JobState, RunnerState, RunState
from hpcflow.util.host import Machine
from hpcflow.util.units import NEVER


class Publish(NamedTuple):
    name: str
    parcel: Parcel


class Withdraw(NamedTuple):
    """Claim a parcel back. If that works, the core hears of it."""

    name: str


class Discard(NamedTuple):
    """Remove the file of a parcel that its runner has read."""

    name: str
    runner: str


class Tell(NamedTuple):
    runner: str
    message: Message


class Submit(NamedTuple):
    token: str
    brief: RunnerConfig
    avoid: tuple[str, ...]


class Poll(NamedTuple):
    local: bool


class Cancel(NamedTuple):
    local: bool
    ids: list[str]
    pending_only: bool


class Audit(NamedTuple):
    """Read these logs and any new ones to their ends, list the parcels, and ask why these jobs ended."""

    runners: list[str]
    jobs: dict[JobKey, str]


Instruction = Publish | Withdraw | Discard | Tell | Submit | Poll | Cancel | Audit


class Desk:
    def __init__(self, state: RunState, prefix: str, epoch: int, machine: Machine) -> None:
        self.state, self.graph = state, state.graph
        self.site = state.settings.site
        self.prefix, self.epoch = prefix, epoch
        self.machine = machine
        self.now = 0.0
        self.wall_offset = 0.0  # turns `now` into a date, for people to read
        self.wake_at = NEVER
        self.changed = True  # the work or the jobs, since the supply of jobs was last reviewed
        self.pace = pacing.pace_for(1, self.site.limits.file_operations)
        self.records: list[Record] = []  # to be written before any instruction is carried out
        self.instructions: list[Instruction] = []
        self.dismissed: set[str] = set()  # runners that were told to go, and jobs that were cancelled

    def record(self, record: Record) -> None:
        self.records.append(record)
        apply(self.state, record)

    def do(self, instruction: Instruction) -> None:
        self.instructions.append(instruction)

    def is_time(self, moment: float) -> bool:
        """Whether a moment has come. If not, the core asks to be woken then."""
        if self.now >= moment:
            return True
        self.wake_at = min(self.wake_at, moment)
        return False

    def review_at(self, moment: float) -> bool:
        """Like `is_time`, and the supply of jobs is then reviewed even if nothing else has happened."""
        due = self.is_time(moment)
        self.changed |= not due
        return due

    def dismiss(self, runner: str) -> None:
        if runner not in self.dismissed:
            self.dismissed.add(runner)
            self.do(Tell(runner, Leave()))
            self.changed = True

    def stop(self, ending: Ending, why: str, token: str = "") -> None:
        if not self.state.stopping:
            self.record(Stopping(ending, why, token))

    def is_local(self, job: JobState | RunnerState) -> bool:
        array = self.state.arrays.get(job.token if isinstance(job, JobState) else job.hello.token)
        return array is not None and array.shape.local
