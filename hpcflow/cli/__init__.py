"""The `hpcflow` command."""

from __future__ import annotations

import gc
import os
import sys


def main() -> None:
    gc.disable()  # importing makes no garbage
    from hpcflow.cli.group import cli, run_command

    gc.freeze()
    gc.enable()
    code = run_command(cli)
    # Everything is on disk, and taking a large graph apart would only waste time.
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
