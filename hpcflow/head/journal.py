"""The head's own log, and its hold on the instance."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Sequence

from hpcflow.instance import epochs
from hpcflow.instance.journal import HeadStarted, Heartbeat, Record, RunSettings
from hpcflow.instance.layout import FORMAT, Layout
from hpcflow.instance.logs import LogWriter
from hpcflow.instance.timing import HEAD_HEARTBEAT
from hpcflow.state.apply import apply
from hpcflow.state.loading import Position, save_snapshot
from hpcflow.state.run_state import RunState
from hpcflow.util.errors import HpcflowError
from hpcflow.util.processes import name_process

CHECK_EVERY = 1.0
WORTH_A_SNAPSHOT = 1 << 20


class Superseded(HpcflowError):
    def __init__(self) -> None:
        super().__init__("another head has taken over this run, so this one leaves.")


class Journal:
    def __init__(
        self, layout: Layout, state: RunState, epoch: int, after: Position, settings: RunSettings
    ) -> None:
        self.layout, self.state, self.epoch = layout, state, epoch
        try:
            self._log = LogWriter(epochs.journal_path(layout, epoch))
        except FileExistsError:
            raise Superseded from None
        self.cancel_requested = False
        self._checked_at = self._written_at = time.monotonic()
        self._snapshot_at = self._snapshot_size = 0
        self.record(HeadStarted(name_process(os.getpid()), time.time(), settings, *after, FORMAT))

    def record(self, record: Record) -> None:
        apply(self.state, record)
        self.write([record])

    def write(self, records: Sequence[Record]) -> None:
        """Append records that the state already reflects."""
        if records:
            self._log.append(records)
            self._log.flush()
            self._written_at = time.monotonic()

    def keep_hold(self) -> None:
        """Show that this head is alive, and make sure that it is still the one."""
        now = time.monotonic()
        if now - self._checked_at >= CHECK_EVERY:
            taken, cancelled = epochs.list_heads(self.layout)
            if taken[-1] > self.epoch:
                raise Superseded
            self._checked_at, self.cancel_requested = now, self.epoch in cancelled
        if now - self._written_at >= HEAD_HEARTBEAT:
            self.write([Heartbeat()])

    @contextlib.contextmanager
    def beating(self) -> Iterator[None]:
        """Show signs of life during a call that may be slow, and that does not write here itself."""

        def beat(number: int, frame: object) -> None:
            with contextlib.suppress(OSError):  # the next record will meet it too
                self.write([Heartbeat()])

        before = signal.signal(signal.SIGALRM, beat)
        signal.setitimer(signal.ITIMER_REAL, HEAD_HEARTBEAT, HEAD_HEARTBEAT)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    def snapshot(self, final: bool = False) -> None:
        """Snapshots cost a bounded share of the work of writing the log."""
        unsaved = self._log.size - self._snapshot_at
        if unsaved > (WORTH_A_SNAPSHOT if final else 4 * max(WORTH_A_SNAPSHOT, self._snapshot_size)):
            self._snapshot_at = self._log.size
            self._snapshot_size = save_snapshot(self.layout, self.state, Position(self.epoch, self._log.size))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._log.close()
            epochs.mark_closed(self.layout, self.epoch)
