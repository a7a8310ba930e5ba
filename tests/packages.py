"""Small FlowIR packages for tests of the engine."""

import json
import shlex
import textwrap
from pathlib import Path

from support import wait_until

QUICK = {"poll": 2, "soonest_poll": 0.5, "grace": 1, "heartbeat": 1}


def shell(name, line, after=None, resources=None, walltime=None, **attributes):
    """A component that runs a shell line."""
    references = [f"{after}:ref"] if after else []
    arguments = " ".join(["-c", shlex.quote(line), *references])
    return {
        "name": name,
        "command": {"executable": "/bin/sh", "arguments": arguments, "expandArguments": "none"},
        "references": references,
        "workflowAttributes": attributes,
        "resourceRequest": resources or {},
        "resourceManager": {"config": {"walltime": walltime} if walltime else {}},
    }


def gate(name, then="true", **options):
    """A component that notes its process in `held`, and runs until the file `open` exists."""
    wait = 'echo $$ >> "$INSTANCE_DIR/held"; until [ -e "$INSTANCE_DIR/open" ]; do sleep 0.05; done'
    return shell(name, f"{wait}; {then}", **options)


def package(user, *components, **fields):
    user.write("flow/conf/flowir_package.yaml", json.dumps({"components": components, **fields}, indent=1))
    return "flow"


def held_tasks(user, count):
    """The processes of `gate` tasks, once so many have started."""

    def started():
        ledger = user.instance / "held"
        pids = [int(pid) for pid in ledger.read_text().split()] if ledger.exists() else []
        return pids if len(pids) >= count else None

    return wait_until(started)


def process_fields(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ["Z"]


def alive(pid):
    return process_fields(pid)[0] != "Z"


def runner_of(task_pid):
    """A task's parent is its worker, whose parent is the runner."""
    worker = int(process_fields(task_pid)[1])
    return int(process_fields(worker)[1])


def use_quick_site(user, *lines, **timing):
    """Have the user's backend notice lost jobs within seconds."""
    backend = user.options[1] if user.options else "fork"
    text = "\n".join([f"backend: {backend}", f"timing: {json.dumps({**QUICK, **timing})}", *lines])
    user.options = ["--site", user.write("quick.yaml", text)]


def steps(user, source):
    """A steps workflow whose root is `Main`. Its steps can call `note(...)`, which `notes` reads."""
    head = (
        "import os, random, signal, time\nfrom hpcflow import *\n\n"
        "def note(*words):\n    with open('notes', 'a') as file:\n        print(*words, file=file)\n\n"
        "def until(name):\n    while not os.path.exists(name):\n        time.sleep(0.02)\n"
    )
    tail = "\nif __name__ == '__main__':\n    Automation(Main).run()\n"
    return user.write("w.py", head + textwrap.dedent(source) + tail)


def notes(user):
    path = user.folder / "notes"
    return path.read_text().splitlines() if path.exists() else []
