"""Helpers shared by the tests."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
PROGRAMS = Path(sys.executable).parent


def wait_until(condition, timeout=60):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


class User:
    """Someone at a shell in an empty folder. Their run is always in `run.instance`."""

    def __init__(self, folder, options=(), env=None):
        self.folder = folder
        self.instance = folder / "run.instance"
        self.options = list(options)  # given to every run, like ["--backend", "slurm"]
        self.env = {**os.environ, "PATH": f"{PROGRAMS}:{os.environ['PATH']}", **(env or {})}
        self.env.pop("HPCFLOW_SITE", None)
        self.started = []

    def write(self, name, text):
        """Write a dedented file; a script with a #! line gets its run bit."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        if path.read_text().startswith("#!"):
            path.chmod(0o755)
        return path

    def start(self, *argv, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [str(word) for word in argv], cwd=self.folder, env=self.env, text=True, **{**pipes, **options}
        )
        self.started.append(process)
        return process

    def finish(self, process, expect=0):
        out, err = process.communicate(timeout=150)
        assert expect is None or process.returncode == expect, f"exit {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def run(self, *argv, expect=0):
        return self.finish(self.start(*argv), expect)

    def hpcflow(self, *args, expect=0):
        return self.run("hpcflow", *args, expect=expect)

    def start_submit(self, workflow, *args, **options):
        return self.start(
            "hpcflow", "submit", workflow, "--instance", self.instance, *self.options, *args, **options
        )

    def submit(self, workflow, *args, expect=0):
        return self.finish(self.start_submit(workflow, *args), expect)

    def tasks(self):
        """The rows of `ls --json`, by name."""
        rows = map(json.loads, self.hpcflow("ls", self.instance, "--json").stdout.splitlines())
        return {row["name"]: row for row in rows}

    def status(self):
        return json.loads(self.hpcflow("status", self.instance, "--json").stdout)

    def read(self, name):
        return (self.instance / name).read_text()

    def clean_up(self):
        for process in self.started:
            if process.poll() is None:
                process.send_signal(2)
                try:
                    process.communicate(timeout=20)
                finally:
                    process.kill()
