"""The definitions in containers/, built on a local base."""

import json
import shutil
import subprocess

import pytest

from cluster import installed, require
from launch.network import software_for_tests
from support import REPOSITORY

FLOW = """
import os, sys
from pathlib import Path
from hpcflow import *

class Ranks(Step):
    resources = Resources(ranks=4, nodes=2, image="tools")
    seen = Output(list)
    def execute(self):
        self.seen = self.comm.gather([self.comm.size, sys.prefix, os.environ["SLURMD_NODENAME"]])

class Read(Step):
    resources = Resources(image="tools")
    paths = Input(list)
    seen = Output(list)
    def execute(self):
        self.seen = [sys.prefix, *(Path(path).read_text() for path in self.paths)]

class Main(Step):
    def execute(self):
        Ranks()
        Read(paths=[File("../one/a"), Path("../two/b").resolve()])
"""


@pytest.fixture
def buildah_command(tmp_path):
    require(installed("buildah"), "this test needs the package buildah")
    store = tmp_path / "store"
    command = ["buildah", "--root", store / "images", "--runroot", store / "run", "--storage-driver=overlay"]
    works = subprocess.run([*command, "info"], capture_output=True).returncode == 0
    require(works, "this test needs a temporary folder that can hold overlay mounts")
    yield command
    subprocess.run([*command, "rm", "--all"], capture_output=True)  # and so unmount them
    shutil.rmtree(store, ignore_errors=True)


@pytest.mark.timeout(600)
def test_both_images_build_and_run_mpi(contained, on_slurm, buildah_command):
    def buildah(*args):
        done = subprocess.run([*buildah_command, *args], cwd=REPOSITORY, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    base = buildah("from", "scratch")
    buildah("copy", base, software_for_tests("debian"), "/")
    buildah("commit", "--rm", base, "localhost/base")
    for name, file, below in (("tools", "Dockerfile", "base"), ("cluster", "cluster.Dockerfile", "tools")):
        options = ["--pull-never", "--isolation=chroot", f"--build-arg=BASE=localhost/{below}"]
        buildah("build", *options, f"--file=containers/{file}", f"--tag=localhost/{name}", ".")
    container = buildah("from", "--pull-never", "localhost/cluster")

    # The launcher is the host's, and the MPI library and Python are the image's.
    user = contained
    user.env["APPTAINERENV_PREPEND_PATH"] = "/opt/hpcflow/bin"  # a mounted image lacks its ENV lines
    launch = {"mpi": "srun --mpi=pmi2", "images": {"tools": buildah("mount", container)}}
    site = user.write("site.yaml", json.dumps({"backend": "slurm", "launch": launch}))
    user.write("one/a", "A"), user.write("two/b", "B"), user.write("work/flow.py", FLOW)
    submit = f"cd work && hpcflow submit flow.py --site {site} --instance {user.instance}"
    user.run("sh", "-c", submit)
    rows = user.tasks()
    seen = rows["main.Ranks"]["output"]["seen"]
    assert [each[:2] for each in seen] == [[4, "/opt/hpcflow"]] * 4
    assert len({each[2] for each in seen}) == 2
    assert rows["main.Read"]["output"]["seen"] == ["/opt/hpcflow", "A", "B"]

    sweep = ["with-cluster", "python", "mpi-sweep.py", "run", "--masses", "[1]"]
    result = user.run(
        *buildah_command, "run", "--isolation=chroot", "--hostname=localhost", container, "--", *sweep
    )
    assert "ran on 4 ranks" in result.stdout
