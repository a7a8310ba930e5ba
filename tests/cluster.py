"""Fixtures that start a Slurm test cluster: the real one, or where that cannot start, a fake one."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import fake_slurm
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


# FAKE_SLURM=1 shows what a contributor without root gets. CI never falls back on the fake.
USES_FAKE = os.environ.get("FAKE_SLURM") == "1" or not (
    os.environ.get("CI") == "true" or (os.geteuid() == 0 and installed("slurmctld"))
)
needs_real_slurm = pytest.mark.skipif(USES_FAKE, reason="needs the real Slurm test cluster, and so root")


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
        require(not USES_FAKE, "FAKE_SLURM is set")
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


class FakeCluster(Cluster):
    """The same nodes and partitions, served by fake_slurm.py. Its commands are in `self.programs`."""

    def __init__(self, *conf, accounting=False, nodes=4, cpus=2, mem=32000, gpus=0):
        """`gpus` is ignored, and `accounting` sets no limits. Tests of those carry `needs_real_slurm`."""
        settings = {"MaxArraySize": 1001, "MessageTimeout": 10, "MinJobAge": 10, "KillWait": 10}
        partitions = {}
        for line in ("PartitionName=batch Default=YES", "PartitionName=debug MaxTime=5", *conf):
            keys = dict(word.split("=", 1) for word in line.split())
            if name := keys.pop("PartitionName", None):
                partitions[name] = {"MaxTime": "INFINITE", "Hidden": "NO", **keys}
            else:
                require(keys.keys() <= settings.keys(), f"{line} needs the real Slurm, and so root")
                settings.update({key: int(value) for key, value in keys.items()})
        settings.update(accounting=accounting, cpus=cpus, mem=mem, partitions=partitions)
        settings["nodes"] = [f"n{number + 1}" for number in range(nodes)]

        self.folder = Path(tempfile.mkdtemp(prefix="fake-slurm-"))
        self.programs = self.folder / "bin"
        self.programs.mkdir()
        fake_slurm.install_commands(self.programs)
        self.env = {"SLURM_CONF": str(self.folder / "conf")}
        (self.folder / "conf").write_text(json.dumps(settings))
        (self.folder / "state").write_text(json.dumps({"next_id": 1, "jobs": [], "down": []}))
        self._lock = (self.folder / "lock").open("a")
        self._controller = subprocess.Popen(
            [sys.executable, "-IS", fake_slurm.__file__, "controller"],
            env={**os.environ, **self.env},
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def run(self, program, *arguments, **options):
        return super().run(self.programs / program, *arguments, **options)

    def freeze(self):
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def thaw(self):
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def down(self):
        self._lock.close()
        self._controller.communicate(timeout=60)
        shutil.rmtree(self.folder)
        assert self._controller.returncode == 0

    def _tool(self, action, *args):
        require(False, "crashing a daemon needs the real Slurm, and so root")


def new_cluster(*conf, **options):
    return (FakeCluster if USES_FAKE else Cluster)(*conf, **options)


@pytest.fixture(scope="session", autouse=True)
def fake_commands_on_path(tmp_path_factory):
    """As with the real commands, one set serves every cluster, and SLURM_CONF says which is meant."""
    with pytest.MonkeyPatch.context() as patch:
        if USES_FAKE:
            fake_slurm.install_commands(folder := tmp_path_factory.mktemp("fake-slurm"))
            patch.setenv("PATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def slurm():
    """The cluster that one pytest process shares among its tests. Leave it as you found it."""
    cluster = new_cluster()
    yield cluster
    cluster.down()


@pytest.fixture
def start_cluster():
    """Start a cluster for one test: `start_cluster("MaxArraySize=11", nodes=2, accounting=True)`.

    Strings are lines of slurm.conf. The sizes are nodes, cpus, threads, mem and gpus.
    """
    started = []

    def start(*conf, **options):
        started.append(new_cluster(*conf, **options))
        return started[-1]

    yield start
    for cluster in started:
        cluster.down()
