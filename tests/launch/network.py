"""A private network for tests of MPI, whose launchers listen on every address."""

import os
import subprocess
import sys
from pathlib import Path

from cluster import Cluster, installed, require
from support import User

# Open MPI as root, with several nodes on one host.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}
_SET_UP = (
    "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && hostname localhost && echo ready && exec cat"
)


def software_for_tests(name):
    """The folder of something that tools/install-test-software installs."""
    folder = Path(sys.prefix) / "test-software" / name
    require(folder.with_suffix(".installed").exists(), f"tools/install-test-software must install {name}")
    return folder


class Network:
    """It has only loopback, and lasts until it is closed or this process ends."""

    def __init__(self):
        require(
            os.geteuid() == 0 and installed("ip"), "a private network needs root and the package iproute2"
        )
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-c", _SET_UP], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        require(self._holder.stdout.readline() == b"ready\n", "this machine allows no private network")
        self.enter = ["nsenter", f"--target={self._holder.pid}", "--net", "--uts"]

    def close(self):
        self._holder.communicate()


class PrivateUser(User):
    def __init__(self, folder, network):
        super().__init__(folder, env=OPEN_MPI)
        self.network = network

    def start(self, *argv, **options):
        return super().start(*self.network.enter, *argv, **options)


class PrivateCluster(Cluster):
    def __init__(self, network, *conf, **sizes):
        self.network = network
        super().__init__(*conf, **sizes)

    def run(self, *argv, **options):
        return super().run(*self.network.enter, *argv, **options)
