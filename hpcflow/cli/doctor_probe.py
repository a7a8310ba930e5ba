"""The program in the test job of `hpcflow doctor`. It uses the filesystem as a runner does."""

from __future__ import annotations

import os
import sys
import time
from importlib.metadata import version

from msgspec import Struct, json

from hpcflow.backend import NODE
from hpcflow.instance.files import await_file
from hpcflow.instance.logs import LogWriter

FOLDER_MARK = "folder-mark"  # a file that the doctor writes before it submits
MARKERS = "markers"
PARCEL = "parcel-"
ROUNDS = 5
PARCEL_WAIT = 300  # seconds


class NodeVersions(Struct, frozen=True):
    """What each marker holds."""

    node: str
    python: str
    hpcflow: str


class WriteFailed(Struct):
    """A line of JSON in the job's output, which is the only channel left if markers cannot be written."""

    write_errno: int


def node_versions() -> NodeVersions:
    node = os.environ.get(NODE) or os.uname().nodename
    return NodeVersions(node, "{}.{}".format(*sys.version_info), version("hpcflow-bridge"))


def main(folder: str, grace: str) -> None:
    import hpcflow.runner.loop  # noqa: F401  # shows that a runner could start here

    # Newer Slurm makes a missing folder on the node, which is then not the doctor's.
    if not await_file(f"{folder}/{FOLDER_MARK}", 0, float(grace)):
        return
    try:
        _answer_parcels(folder)
    except OSError as error:
        print(json.encode(WriteFailed(error.errno or 0)).decode(), flush=True)
        raise


def _answer_parcels(folder: str) -> None:
    """Write a marker, and one more for each parcel claimed."""
    log, marker = LogWriter(f"{folder}/{MARKERS}"), node_versions()
    for number in range(ROUNDS):
        log.append([marker])
        log.flush()
        deadline = time.monotonic() + PARCEL_WAIT
        while f"{PARCEL}{number}" not in os.listdir(folder):
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)
        os.rename(f"{folder}/{PARCEL}{number}", f"{folder}/claimed-{number}")
    log.append([marker])
    log.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
