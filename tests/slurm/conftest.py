"""A user of the test cluster, whose Slurm commands are noted and can be made to misbehave."""

import shutil

import pytest

from cluster import new_cluster
from fake_slurm import COMMANDS
from support import User


class Spy:
    """Wrappers of Slurm's commands, first on a user's PATH, as a centre would install them."""

    def __init__(self, user):
        self.user, self.log = user, user.write("bin/log", "")
        for command in COMMANDS:
            self.wrap(command)
        user.env["PATH"] = f"{self.log.parent}:{user.env['PATH']}"

    def wrap(self, command, lines=""):
        """Run shell lines first. They have the real command in $real, and this call's number in $call."""
        script = [
            f"#!/bin/bash\nreal={shutil.which(command)}",
            f'echo "{command} $*" >> {self.log}; call=$(grep -c ^{command} {self.log})',
            lines,
            'exec $real "$@"\n',
        ]
        self.user.write(f"bin/{command}", "\n".join(script))

    def calls(self, command=""):
        return [line.split() for line in self.log.read_text().splitlines() if line.startswith(command)]

    def submissions(self):
        """The options of each call of sbatch."""
        return [dict(word[2:].partition("=")[::2] for word in call[1:]) for call in self.calls("sbatch")]


class ClusterUser(User):
    def __init__(self, folder):
        super().__init__(folder, ["--backend", "slurm"], {"XDG_CONFIG_HOME": str(folder / "config")})
        self.spy = Spy(self)

    def join(self, cluster):
        self.cluster = cluster
        self.env.update(cluster.env)
        return self

    def ledger(self):
        """The lines that tasks have appended to $INSTANCE_DIR/ledger."""
        return self.read("ledger").splitlines()


@pytest.fixture
def newcomer(tmp_path):
    """A user who has yet to `join` a cluster."""
    user = ClusterUser(tmp_path)
    user.env["SLURM_CONF"] = str(user.write("no-cluster.conf", ""))
    yield user
    user.clean_up()


@pytest.fixture
def user(slurm, newcomer):
    return newcomer.join(slurm)


@pytest.fixture(scope="session")
def centre():
    """Like a large centre: accounting, short arrays, GPUs, whole nodes and closed partitions."""
    cluster = new_cluster(
        "MaxArraySize=11",
        "PartitionName=whole Nodes=ALL OverSubscribe=EXCLUSIVE MaxTime=1-0 DefaultTime=30",
        "PartitionName=hidden Nodes=ALL Hidden=YES",
        "PartitionName=theirs Nodes=ALL AllowAccounts=others",
        accounting=True,
        cpus=4,
        gpus=2,
    )
    yield cluster
    cluster.down()


@pytest.fixture
def member(centre, newcomer):
    """A user of the centre. The limits that a test sets on them are lifted after it."""
    yield newcomer.join(centre)
    newcomer.clean_up()
    centre.run(
        "sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=-1", "MaxWall=-1", check=False
    )
    centre.clear()
