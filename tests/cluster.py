"""Fixtures that start the real Slurm test cluster."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import REPOSITORY, wait_until

TOOL = REPOSITORY / "tools" / "slurm-cluster"
# Start jobs at once, and kill those that ignore SIGTERM soon.
EAGER = ("SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1", "KillWait=10")


def require(met, reason):
    """Skip a test whose needs this machine does not meet. In CI that is a failure."""
    if not met:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def installed(program):
    return shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


def graphviz():
    """pygraphviz, whose wheel needs libraries that a minimal system lacks."""
    try:
        import pygraphviz
    except ImportError:
        require(False, "drawing needs the packages libglib2.0-0, libxext6 and libxrender1")
    return pygraphviz


class Cluster:
    """A running cluster: by default nodes n1 to n4 of 2 cores, in partitions batch and debug (5 minutes)."""

    def __init__(self, *conf, accounting=False, **sizes):
        require(os.geteuid() == 0, "the Slurm test cluster needs root")
        require(installed("slurmctld"), "the Slurm test cluster needs the package slurm-wlm")
        if accounting:
            require(
                installed("slurmdbd"), "Slurm's accounting needs the packages slurmdbd and mariadb-server"
            )
        # Not under pytest's folders: sockets need a short path, which other users must be able to enter.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        self.folder.chmod(0o755)
        self.env = {"SLURM_CONF": str(self.folder / "etc" / "slurm.conf")}
        options = [word for line in (*EAGER, *conf) for word in ("--conf", line)]
        options += [word for name, size in sizes.items() for word in (f"--{name}", size)]
        self._tool("up", "--owner", os.getpid(), *options, *["--accounting"] * accounting)

    def run(self, *argv, check=True):
        """Run a command against this cluster, and return what it prints."""
        result = subprocess.run(
            [str(word) for word in argv],
            env={**os.environ, **self.env},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
            umask=0o022,
        )
        assert not check or result.returncode == 0, f"{argv}: exit {result.returncode}\n{result.stderr}"
        return result.stdout

    def queue(self):
        """The state of each job that has not ended, by id: {"12_0": "RUNNING"}."""
        lines = self.run("squeue", "--all", "--array", "-h", "-o", "%i %T").splitlines()
        return dict(line.split() for line in lines)

    def wait_until_empty(self):
        wait_until(lambda: not self.queue())

    def clear(self):
        """Cancel every job, and wait for them to end."""
        if jobs := {job.partition("_")[0] for job in self.queue()}:
            self.run("scancel", *jobs, check=False)
            self.wait_until_empty()

    def stop(self, daemon):
        """Kill slurmctld, slurmdbd or a node's daemon (n1, ...), as a crash would."""
        self._tool("stop", daemon)

    def start(self, daemon):
        self._tool("start", daemon)

    def freeze(self, daemon="slurmctld"):
        """Make a daemon take connections but give no answer, until `thaw`."""
        os.kill(self._pid(daemon), signal.SIGSTOP)

    def thaw(self, daemon="slurmctld"):
        os.kill(self._pid(daemon), signal.SIGCONT)

    def down(self):
        self._tool("down")
        shutil.rmtree(self.folder)

    def _pid(self, daemon):
        return int((self.folder / "run" / f"{daemon}.pid").read_text())

    def _tool(self, action, *args):
        self.run(TOOL, action, self.folder, *args)


@pytest.fixture(scope="session")
def slurm():
    """The cluster that one pytest process shares among its tests. Leave it as you found it."""
    cluster = Cluster()
    yield cluster
    cluster.down()


@pytest.fixture
def start_cluster():
    """Start a cluster for one test: `start_cluster("MaxArraySize=11", nodes=2, accounting=True)`.

    Strings are lines of slurm.conf. The sizes are nodes, cpus, threads, mem and gpus.
    """
    started = []

    def start(*conf, **options):
        started.append(Cluster(*conf, **options))
        return started[-1]

    yield start
    for cluster in started:
        cluster.down()
