"""Append-only JSON lines with one writer."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from hpcflow.instance.timing import SYNC_INTERVAL

T = TypeVar("T")
CHUNK = 4 << 20
encode_lines = msgspec.json.Encoder().encode_lines


def write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


class LogWriter:
    """Creates a log, which must not exist yet."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        self._synced_at = time.monotonic()
        self.size = 0

    def append(self, lines: Sequence[object]) -> None:
        """From here on the lines outlive this process, though not yet this host."""
        data = encode_lines(lines)
        write_all(self._descriptor, data)
        self.size += len(data)

    def flush(self) -> None:
        """Let other hosts see what was appended."""
        if time.monotonic() - self._synced_at > SYNC_INTERVAL:
            os.fsync(self._descriptor)
            self._synced_at = time.monotonic()
        else:
            # NFS sends its buffers at any close(); elsewhere this is free, where fsync is not.
            os.close(os.dup(self._descriptor))

    def close(self) -> None:
        os.close(self._descriptor)


def append_lines(path: str, lines: Sequence[object]) -> None:
    """Append to a file whose previous writer may have died in mid-line."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        write_all(descriptor, b"\n" + encode_lines(lines))
    finally:
        os.close(descriptor)


def read_whole_lines(path: str, offset: int) -> bytes:
    """The complete lines from `offset` on: a few megabytes at most, but at least one if there is one."""
    try:
        # Reopen every time: NFS checks its cache at open(), so a kept handle can miss appends.
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return b""
    try:
        size = 1 << 16
        while len(data := os.pread(descriptor, size, offset)) == size and (size < CHUNK or b"\n" not in data):
            size *= 8
    finally:
        os.close(descriptor)
    # NFS shows zeros where a page has not reached the server yet.
    data = data.partition(b"\0")[0]
    return data[: data.rfind(b"\n") + 1]


def decode_prefix(decoder: msgspec.json.Decoder[T], data: bytes) -> tuple[list[T], int]:
    """The lines up to the first damaged one, and their length in bytes."""
    try:
        return decoder.decode_lines(data), len(data)
    except msgspec.DecodeError:
        lines, length = [], 0
        for line in data.split(b"\n")[:-1]:
            try:
                lines += decoder.decode_lines(line)
            except msgspec.DecodeError:
                break
            length += len(line) + 1
        return lines, length


def read_lines(
    path: str, offset: int, decoder: msgspec.json.Decoder[T], end: float = float("inf")
) -> tuple[list[T], int]:
    """New lines of a log, and the offset after them. A torn line is not yet written."""
    data = read_whole_lines(path, offset)
    lines, length = decode_prefix(decoder, data[: int(min(len(data), end - offset))])
    return lines, offset + length
