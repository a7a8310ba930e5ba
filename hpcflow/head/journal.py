"""The head's own log, and its hold on the instance."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Sequence

from hpcflow.errors import HpcflowError
from hpcflow.instance import epochs
from hpcflow.instance.journal import Beat, Began, Record, Settings
from hpcflow.instance.layout import Layout
from hpcflow.instance.logs import LogWriter
from hpcflow.processes import name_process
from hpcflow.state.loading import Position, save_snapshot
from hpcflow.state.run import RunState

CHECK_EVERY = 1.0
WORTH_A_SNAPSHOT = 1 << 20


class Superseded(HpcflowError):
    def __init__(self) -> None:
        super().__init__("another head has taken over this run, so this one leaves.")


class Journal:
    def __init__(
        self, layout: Layout, state: RunState, epoch: int, after: Position, settings: Settings
    ) -> None:
        self.layout, self.state, self.epoch = layout, state, epoch
        try:
            self._log = LogWriter(epochs.journal_path(layout, epoch))
        except FileExistsError:
            raise Superseded from None
        self.cancel_requested = False
        self._checked_at = self._written_at = time.monotonic()
        self._snapshot_at = self._snapshot_size = 0
        self.record(Began(name_process(os.getpid()), time.time(), settings, *after))

    def record(self, record: Record) -> None:
        self.state.apply(record)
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
        if now - self._written_at >= epochs.BEAT:
            self.write([Beat()])

    @contextlib.contextmanager
    def beating(self) -> Iterator[None]:
        """Show signs of life during a call that may be slow, and that does not write here itself."""

        def beat(number: int, frame: object) -> None:
            with contextlib.suppress(OSError):  # the next record will meet it too
                self.write([Beat()])

        before = signal.signal(signal.SIGALRM, beat)
        signal.setitimer(signal.ITIMER_REAL, epochs.BEAT, epochs.BEAT)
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
