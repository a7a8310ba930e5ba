"""`logs`: what a task printed."""

from __future__ import annotations

import codecs
import contextlib
import os
import sys
import time
from collections.abc import Sequence

from hpcflow.graph.context import STDERR
from hpcflow.graph.model import REPLICA_MASK
from hpcflow.state.task_graph import DONE, FAILED
from hpcflow.util.errors import InputError, Problem
from hpcflow.views.console import as_text, one_line, say, write
from hpcflow.views.counts import LABELS
from hpcflow.views.facts import facts_of
from hpcflow.views.history import History
from hpcflow.views.reading import Run, folder_of

PAUSE = 0.25
CHUNK = 1 << 20


class _Unread(Exception):
    """The pipe has closed."""


class _Printer:
    """Prints what is new in a folder's files. On a terminal, a heading says which file that is."""

    def __init__(self, folder: str, files: Sequence[str]) -> None:
        self._folder, self._files = folder, files
        self._read: dict[str, tuple[int, int]] = {}  # each file's inode, and the offset in it
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in files}
        self._on_terminal = sys.stdout.isatty()
        self._mid_line = False
        self.last = ""  # the file that was printed last

    def print_news(self) -> None:
        for name in self._files:
            # Reopened every time, since NFS checks its cache at open().
            with contextlib.suppress(FileNotFoundError), open(f"{self._folder}/{name}", "rb") as file:
                status = os.fstat(file.fileno())
                inode, offset = self._read.get(name, (0, 0))
                same_attempt = inode == status.st_ino and offset <= status.st_size
                file.seek(offset if same_attempt else 0)
                while data := file.read(CHUNK):
                    self.print(name, self._decoders[name].decode(data))
                self._read[name] = (status.st_ino, file.tell())

    def print(self, name: str, text: str) -> None:
        start = ""
        if name != self.last:
            start = "\n" * self._mid_line + f"==> {name} <==\n" * (self._on_terminal and len(self._files) > 1)
        self.last, self._mid_line = name, not text.endswith("\n")
        if self._on_terminal:
            text = "\r".join(map(as_text, text.split("\r")))  # a progress bar may keep its line
        if not write(sys.stdout, start + text):
            raise _Unread


def show_logs(run: Run, task: int, files: Sequence[str], attempt: int | None, follow: bool) -> None:
    printer = _Printer(_folder(run, task, attempt), files)
    with contextlib.suppress(_Unread):
        printer.print_news()
        look_at = 0.0
        while follow and attempt is None and run.graph.state_of(task) < DONE and run.label == "running":
            time.sleep(PAUSE)
            if (now := time.monotonic()) >= look_at:
                run = Run(run.layout)
                look_at = now + max(1, 10 * (time.monotonic() - now))
            printer.print_news()
        state, past = run.graph.state_of(task), run.state.retry_states.get(task)
        if (
            attempt is None
            and STDERR in files
            and state == FAILED
            and past
            and past.outcome
            and past.outcome.error
        ):
            printer.print("error", past.outcome.error.rstrip() + "\n")
        if not printer.last:
            say(f"{one_line(run.graph.name_of(task))} ({LABELS[state]}) has printed nothing.")


def _folder(run: Run, task: int, attempt: int | None) -> str:
    if attempt is not None:
        relative = run.graph.node_of(task).group.task_folder(task & REPLICA_MASK)
        if os.path.isdir(earlier := f"{run.layout.attempts}/{relative}/{attempt}"):
            return earlier
        (facts,) = facts_of(run, History(run, only=task), [task])
        if attempt != facts.listed.attempts:
            cause = f"{facts.listed.name} has no logs of an attempt {attempt}."
            raise InputError(Problem(cause, "`hpcflow view` lists its attempts.", "--attempt"))
    return folder_of(run.layout, run.state, task)
