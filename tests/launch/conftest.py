import shutil
import subprocess

import pytest

from cluster import installed, require
from launch.network import Network, PrivateCluster, PrivateUser, software_for_tests

HELLO = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(int argc, char **argv) {
    int rank, size;
    const char *node = getenv("SLURMD_NODENAME");
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    printf("%d %d %s\n", rank, size, node ? node : "here");
    return MPI_Finalize();
}
"""


@pytest.fixture(scope="session")
def network():
    network = Network()
    yield network
    network.close()


@pytest.fixture(scope="session")
def private_slurm(network):
    cluster = PrivateCluster(network)
    yield cluster
    cluster.down()


@pytest.fixture
def private(tmp_path, network):
    """A user of the fork backend, with Open MPI and no way out of this machine."""
    require(installed("orterun") or installed("prterun"), "these tests need the package openmpi-bin")
    user = PrivateUser(tmp_path, network)
    yield user
    user.clean_up()


@pytest.fixture
def on_slurm(private, private_slurm):
    private.options = ["--backend", "slurm"]
    private.env.update(private_slurm.env)
    return private


@pytest.fixture(scope="session")
def mpich():
    """A virtual environment with MPICH and mpi4py, and without hpcflow."""
    return software_for_tests("mpich")


@pytest.fixture(scope="session")
def hello(tmp_path_factory, mpich):
    """A C program for each MPI, whose ranks print their number, the world's size and their node."""
    require(installed("mpicc"), "these tests need the package libopenmpi-dev")
    folder = tmp_path_factory.mktemp("hello")
    (folder / "hello.c").write_text(HELLO)
    for name, compiler in (("openmpi", "mpicc"), ("mpich", mpich / "bin" / "mpicc")):
        subprocess.run([compiler, "hello.c", "-o", name], cwd=folder, check=True)
    return {name: folder / name for name in ("openmpi", "mpich")}


@pytest.fixture(scope="session")
def apptainer():
    return software_for_tests("apptainer") / "bin" / "apptainer"


@pytest.fixture
def contained(private, apptainer):
    """The same user, with Apptainer on the PATH."""
    private.write(
        "programs/apptainer", f'#!/bin/sh\necho "$1" >> {private.folder}/calls\nexec {apptainer} "$@"\n'
    )
    private.env.update(
        PATH=f"{private.folder}/programs:{private.env['PATH']}:{apptainer.parent}",
        APPTAINER_NO_PRIVS="1",
        APPTAINER_NO_MOUNT="tmp",  # or it would see every test's files anyway
        APPTAINER_CACHEDIR=str(private.folder / "cache"),
    )
    return private


@pytest.fixture(scope="session")
def busybox(tmp_path_factory):
    """The root folder of an image that has only BusyBox, and the file /mark."""
    require(installed("busybox"), "these tests need the package busybox-static")
    root = tmp_path_factory.mktemp("busybox")
    for name in ("bin", "etc", "tmp"):
        (root / name).mkdir()
    shutil.copy(installed("busybox"), root / "bin")
    for name in subprocess.check_output([root / "bin/busybox", "--list"], text=True).split():
        if name != "busybox":
            (root / "bin" / name).symlink_to("busybox")
    (root / "mark").write_text("in the image\n")
    return root
