#!/usr/bin/env python3
"""The real head, over 1,000 imitated runners and a million tasks.

    benchmarks/scale.py [TASKS]

File operations are counted by strace, which must be installed: each call that names a path or lists a
folder, and one read or write for each file that is opened.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hpcflow.instance.journal import MarkersRead
from hpcflow.instance.layout import Layout
from hpcflow.instance.markers import Finished, Hello
from hpcflow.state.loading import read_journal

PACKAGE = """
components:
- name: Task
  command: {executable: "true"}
  workflowAttributes: {replicate: %d}
  resourceManager: {config: {walltime: 10}}
"""
COSTS = {"openat": 2, "rename": 1, "unlink": 1, "newfstatat": 1}


def timed(*argv):
    """The seconds and the peak megabytes of a command."""
    began = time.monotonic()
    process = subprocess.Popen(argv)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, argv
    return round(time.monotonic() - began, 2), usage.ru_maxrss // 1024


def main(tasks=1_000_000):
    folder = Path(tempfile.mkdtemp(prefix="scale-"))
    os.chdir(folder)
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
    Path("flow.yaml").write_text(PACKAGE % tasks)
    Path("left").touch()
    os.environ.update(PYTHONPATH=str(HERE / "imitation"), IMITATION_QUEUE=str(folder / "left"))
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", "trace", "-e", f"trace={','.join(COSTS)}"]
    seconds, megabytes = timed(
        *trace, "hpcflow", "submit", "flow.yaml", "--backend", "imitation", "--instance", "run"
    )
    calls = (line.split()[1].partition("(")[0] for line in Path("trace").open() if "/.hpcflow/" in line)  # noqa: SIM115
    operations = sum(COSTS[call] for call in calls)
    resumed = timed("hpcflow", "resume", "run")
    Path("run/.hpcflow/snapshot.json").unlink()
    replayed = timed("hpcflow", "resume", "run")
    batches = (
        record.markers
        for records, _ in read_journal(Layout(str(folder / "run")))
        for record in records
        if isinstance(record, MarkersRead)
    )
    runners, first, last = 0, float("inf"), 0
    for marker in (marker for batch in batches for marker in batch):
        runners += isinstance(marker, Hello)
        if isinstance(marker, Finished):
            first, last = min(first, marker.at), max(last, marker.at)
    figures = {
        "runners": runners,
        "seconds, submit to exit": seconds,
        "tasks a second, submit to exit": round(tasks / seconds),
        "tasks a second, first to last task": round(tasks / (last - first)),
        "peak MB": megabytes,
        "file operations a second": round(operations / seconds),
        "resume: seconds, MB": resumed,
        "resume with no snapshot: seconds, MB": replayed,
    }
    print(json.dumps(figures, indent=1))
    shutil.rmtree(folder)


HERE = Path(__file__).resolve().parent
if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
