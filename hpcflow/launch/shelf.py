"""Work that one of a runner's workers does for all of them."""

from __future__ import annotations

import fcntl
import os
import zlib
from collections.abc import Callable

from msgspec import msgpack

_found: dict[bytes, bytes] = {}
_APPENDING = 1 << 32  # a byte to lock that no key's checksum names


def once(shelf: int | None, key: bytes, make: Callable[[], bytes]) -> bytes:
    """What `make` returns. Workers that want the same key wait for the first; if it fails, they try."""
    if key not in _found:
        _found[key] = make() if shelf is None else _shared(shelf, key, make)
    return _found[key]


def _shared(shelf: int, key: bytes, make: Callable[[], bytes]) -> bytes:
    # The file is in this host's memory, so its locks are sound, and they end with their holder.
    try:
        fcntl.lockf(shelf, fcntl.LOCK_EX, 1, zlib.crc32(key))
        if (known := _read(shelf).get(key)) is None:
            known = make()
            record = msgpack.encode((key, known)).hex().encode()
            fcntl.lockf(shelf, fcntl.LOCK_EX, 1, _APPENDING)
            os.pwrite(shelf, b"\n" + record + b".", os.fstat(shelf).st_size)
        return known
    finally:
        fcntl.lockf(shelf, fcntl.LOCK_UN)


def _read(shelf: int) -> dict[bytes, bytes]:
    lines = os.pread(shelf, os.fstat(shelf).st_size, 0).split()
    return dict(msgpack.decode(bytes.fromhex(line[:-1].decode())) for line in lines if line.endswith(b"."))
