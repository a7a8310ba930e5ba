"""Large blocks of memory, such as arrays, each stored as a blob of its own."""

from __future__ import annotations

import mmap
import os

from hpcflow.instance.blobs import blob_path, store_blob
from hpcflow.util.units import MIB

LARGE = MIB
_MAPPED = 32 * MIB  # each mapping holds a file descriptor, so only the largest get one
_recent: dict[tuple[str, int, bytes], str] = {}


def store_buffer(root: str, view: memoryview) -> str:
    """The blob of these bytes. Passing an array again costs a comparison, which is cheaper than a hash."""
    key = root, len(view), view[:: len(view) // 64 + 1].tobytes()
    name = _recent.get(key)
    if name is None or not _holds(blob_path(root, name), view):
        if len(_recent) > 1000:
            _recent.clear()
        name = _recent[key] = store_blob(root, [view])
    return name


def _holds(path: str, view: memoryview) -> bool:
    with open(path, "rb", buffering=0) as file:
        block, at = bytearray(MIB // 4), 0
        while count := file.readinto(block):
            if not block.startswith(view[at : at + count]):
                return False
            at += count
    return at == len(view)


def load_buffer(root: str, name: str) -> mmap.mmap | bytearray:
    """A private, writable copy. The largest share their pages between readers until they are changed."""
    with open(blob_path(root, name), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size >= _MAPPED:
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
        block = bytearray(size)
        file.readinto(block)
        return block
