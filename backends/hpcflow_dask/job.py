"""A job, as its keeper holds it."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from hpcflow.backend import Listed
from hpcflow_dask.mailbox import Start

if TYPE_CHECKING:
    from distributed import Future


class Job:
    def __init__(self, job_id: str, order: Start) -> None:
        self.id, self.token, self.kind, self.cores = job_id, order.token, order.kind, order.cores
        self.worker = ""  # its address
        self.reason = ""  # why it has none
        self.hopeless = False
        self.future: Future[None] | None = None
        self.started = False
        self.cancelled_at: float | None = None
        self.over = False

    @property
    def is_waiting(self) -> bool:
        return not (self.worker or self.hopeless or self.over)

    def listed(self) -> Listed:
        if self.worker:
            return Listed(self.id, "running")
        return Listed(self.id, "pending", self.reason, self.hopeless and not self.over)

    def give_up(self, reason: str) -> None:
        self.reason, self.hopeless = reason, True

    def end(self, last_words: str = "") -> None:
        self.over = True
        if last_words:
            with contextlib.suppress(OSError), open(self.log, "a") as log:
                print(f"hpcflow: {last_words}", file=log)

    @property
    def log(self) -> str:
        """Relative to the jobs' folder. Each job has its own, since appends from two hosts can collide."""
        return f"{self.id}.out"
