"""What the scheduler's answers teach about its limits, and when to ask again."""

from __future__ import annotations

from hpcflow.backend import Refused
from hpcflow.head.desk import Desk
from hpcflow.head.witness import Witness
from hpcflow.instance.journal import Submitted
from hpcflow.util.units import NEVER

MOST_JOBS = 1000  # where the site names no limit
BAD_NODE = 3  # strikes, after which a node is avoided


class Refusals:
    def __init__(self, desk: Desk, witness: Witness) -> None:
        self.desk, self.state, self.witness = desk, desk.state, witness
        self.array_size = desk.site.limits.array_size or MOST_JOBS
        self.batch = MOST_JOBS  # the most jobs worth asking for at once
        self.retry_at = 0.0
        self.local_failed = self._needs_every_node = False
        self._refusals = 0  # in a row
        self._refused_since = NEVER

    def hear(self, token: str, answer: list[str] | Refused) -> None:
        desk, array = self.desk, self.state.arrays[token]
        if array.shape.local:
            self.local_failed = isinstance(answer, Refused)
        if not isinstance(answer, Refused):
            desk.record(Submitted(token, answer))
            self._refusals, self._refused_since = 0, NEVER
            self.batch = min(2 * self.batch, MOST_JOBS) if self.witness.ended_since_refusal else self.batch
            self.witness.expect_news(array.shape.local)
            return
        if answer.kind == "unclear":  # the jobs stay on the books until a poll has looked for them
            self.witness.poll_soon(array.shape.local)
        else:
            desk.record(Submitted(token, [], answer.message))
        if answer.kind == "array_size" and array.count > 1:
            self.array_size = array.count // 2
        elif answer.kind == "limit" and array.count > 1:
            self.batch = array.count // 2
            self.witness.ended_since_refusal = False
        elif answer.kind == "never" and self.bad_nodes():
            self._needs_every_node = True
        elif answer.kind in ("never", "array_size"):
            desk.stop("failed", f"the scheduler refused a job:\n{answer.message}")
        else:
            self._wait_out(answer)

    def _wait_out(self, refusal: Refused) -> None:
        desk, timing = self.desk, self.desk.site.timing
        self.retry_at = desk.now + min(timing.soonest_poll * 2**self._refusals, max(timing.poll, 1))
        self._refusals = min(self._refusals + 1, 20)
        self.witness.ended_since_refusal = False
        queued = self.witness.others or any(
            job.id and not desk.is_local(job) for job in self.state.jobs.values()
        )
        # Some sites give the error for "too many jobs" also when the account is missing or spent.
        self._refused_since = NEVER if queued else min(self._refused_since, desk.now)
        if refusal.kind == "limit":
            self.witness.poll_soon(local=False)
        if desk.now - self._refused_since >= timing.refusals:
            desk.stop("failed", f"the scheduler keeps refusing jobs:\n{refusal.message}")

    def bad_nodes(self) -> tuple[str, ...]:
        """Never many: if every node fails, the fault is not theirs."""
        host_failures = {} if self._needs_every_node else self.state.host_failures
        worst = sorted(
            (host for host in host_failures if host_failures[host] >= BAD_NODE),
            key=lambda host: -host_failures[host],
        )
        return tuple(worst[: 1 + len(self.state.departed) // 10])
