"""Large values and code, stored once under a name made from their content."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence

from hpcflow.instance.files import await_file, write_whole
from hpcflow.instance.layout import Layout
from hpcflow.instance.timing import BLOB_WAIT
from hpcflow.util.errors import HpcflowError


def store_blob(root: str, chunks: Sequence[bytes | memoryview]) -> str:
    digest, size = hashlib.sha256(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += memoryview(chunk).nbytes
    text = digest.hexdigest()
    name = f"{text[:2]}/{text[2:32]}-{size}"
    path = f"{Layout(root).blobs}/{name}"
    folder, file = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    if file not in os.listdir(folder):  # a stat would make NFS remember "not found"
        write_whole(path, chunks)
    return name


def blob_path(root: str, name: str) -> str:
    """The path of a blob, once this host sees all of it."""
    path = f"{Layout(root).blobs}/{name}"
    if not await_file(path, int(name.rpartition("-")[2]), BLOB_WAIT):
        raise HpcflowError(f"the stored value {path} is missing or cut short.")
    return path
