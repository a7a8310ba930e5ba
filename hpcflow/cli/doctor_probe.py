"""The node's half of `hpcflow doctor`. It uses the filesystem as a runner does."""

from __future__ import annotations

import os
import sys
import time
from importlib.metadata import version

from msgspec import Struct

from hpcflow.backend import NODE
from hpcflow.instance.files import await_file
from hpcflow.instance.logs import LogWriter

INVITATION = "invitation"
MARKERS = "markers"
PARCEL = "parcel-"
ROUNDS = 5
PATIENCE = 300


class Greeting(Struct, frozen=True):
    node: str
    python: str
    hpcflow: str


def greeting() -> Greeting:
    node = os.environ.get(NODE) or os.uname().nodename
    return Greeting(node, "{}.{}".format(*sys.version_info), version("hpcflow-bridge"))


def main(folder: str, grace: str) -> None:
    """Write a marker, and one more for each parcel claimed."""
    import hpcflow.runner.runner  # noqa: F401  # with all that it needs

    # Newer Slurm makes a missing folder on the node, which is then not the doctor's.
    if not await_file(f"{folder}/{INVITATION}", 0, float(grace)):
        return
    log, marker = LogWriter(f"{folder}/{MARKERS}"), greeting()
    for number in range(ROUNDS):
        log.append([marker])
        log.flush()
        deadline = time.monotonic() + PATIENCE
        while f"{PARCEL}{number}" not in os.listdir(folder):
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)
        os.rename(f"{folder}/{PARCEL}{number}", f"{folder}/claimed-{number}")
    log.append([marker])
    log.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
