"""One head at a time: each takes the next epoch by exclusive create, and writes its own log."""

from __future__ import annotations

import contextlib
import os
import time

from hpcflow.instance.files import write_whole
from hpcflow.instance.journal import RECORDS, Began
from hpcflow.instance.layout import Layout
from hpcflow.instance.logs import decode_prefix
from hpcflow.processes import is_alive

BEAT = 4.0  # a head writes to its log at least this often
LEASE = 5 * BEAT  # one on another host that has not for this long is taken for dead


def journal_path(layout: Layout, epoch: int) -> str:
    return f"{layout.heads}/{epoch}.log"


def list_heads(layout: Layout) -> tuple[list[int], set[int]]:
    """The epochs so far, and those whose head has been asked to cancel the run."""
    names = [name.partition(".") for name in os.listdir(layout.heads)]
    epochs = sorted(int(epoch) for epoch, _, kind in names if kind == "log")
    return epochs, {int(epoch) for epoch, _, kind in names if kind == "cancel"}


def request_cancel(layout: Layout, epoch: int) -> None:
    write_whole(f"{layout.heads}/{epoch}.cancel", [])


def mark_closed(layout: Layout, epoch: int) -> None:
    """Lets a head on another host take over without waiting."""
    write_whole(f"{layout.heads}/{epoch}.closed", [])


def read_began(layout: Layout, epoch: int) -> Began | None:
    with open(journal_path(layout, epoch), "rb") as file:
        records, _ = decode_prefix(RECORDS, file.readline())
    return records[0] if records and isinstance(records[0], Began) else None


def live_head(layout: Layout) -> tuple[int, str] | None:
    """The epoch and process of the head, if one seems to be alive."""
    epochs, _ = list_heads(layout)
    if not epochs or f"{epochs[-1]}.closed" in os.listdir(layout.heads):
        return None
    began = read_began(layout, epochs[-1])
    alive = is_alive(began.process) if began else None
    if alive is None:
        alive = _age_of(layout, epochs[-1]) < (LEASE if began else 1)
    return (epochs[-1], began.process if began else "") if alive else None


def _age_of(layout: Layout, epoch: int) -> float:
    """By the file server's clock alone, where we may write."""
    with open(journal_path(layout, epoch), "rb") as file:
        written = os.fstat(file.fileno()).st_mtime
    now = time.time()
    probe = f"{layout.heads}/.{os.urandom(4).hex()}"
    with contextlib.suppress(OSError), open(probe, "xb") as file:
        now = os.fstat(file.fileno()).st_mtime
        os.unlink(probe)
    return now - written
