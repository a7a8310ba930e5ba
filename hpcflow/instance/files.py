"""The few ways in which files are written and awaited on a shared filesystem."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
import time
from collections.abc import Iterable

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
MOST_HASHED = 16 << 20


def write_whole(path: str, chunks: Iterable[bytes | memoryview], mode: int = 0o644) -> None:
    """Make a file appear whole or not at all."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name[:100]}.{os.urandom(4).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(chunks)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def claim_by_rename(path: str, claimant: str) -> bytes | None:
    """Rename a file to `<path>.<claimant>` and return its content, or None if another claimant was first."""
    # Within one folder: across folders, Lustre may take a global lock.
    claimed = f"{path}.{claimant}"
    try:  # noqa: SIM105
        os.rename(path, claimed)
    except OSError:
        pass  # NFS can report failure for a rename that happened, so look all the same
    try:
        with open(claimed, "rb", buffering=0) as file:
            return file.read()
    except FileNotFoundError:
        return None


def stamp_of(paths: Iterable[str], root: str = "") -> str:
    """A digest of the sizes and times of files, which need not exist. Empty if none is named.

    A relative path is in the instance `root`. A replayed parent writes those anew, so their content counts.
    """
    marks = []
    for path in sorted(set(paths)):
        try:
            status = os.stat(whole := os.path.join(root, path))
            by_content = whole != path and stat.S_ISREG(status.st_mode) and status.st_size <= MOST_HASHED
            version = status.st_size, status.st_mtime_ns
            marks.append((path, _digest_of_file(whole, version) if by_content else version))
        except (OSError, ValueError):
            marks.append((path, ""))
    return _digest(ascii(marks).encode()) if marks else ""


@functools.lru_cache(maxsize=256)
def _digest_of_file(path: str, version: object) -> str:
    with open(path, "rb") as file:
        return _digest(file.read())


def _digest(data: bytes) -> str:
    from hpcflow.util.digest import digest  # hashlib is slow to import, and runners never get here

    return digest(data)


def await_file(path: str, size: int, seconds: float) -> bool:
    """Wait up to `seconds` until this host sees at least `size` bytes of what another host wrote."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while True:
        try:
            # NFS checks its cached size at open(), not at stat().
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            seen = os.fstat(descriptor).st_size
            os.close(descriptor)
            if seen >= size:
                return True
        except FileNotFoundError:
            # NFS remembers "not found" until the folder is read again.
            with contextlib.suppress(OSError):
                os.listdir(os.path.dirname(path))
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 2, 1)
