"""The test cluster needs root, but its users do not."""

import os
import pwd
import shutil
import sys
import sysconfig
import tempfile
from importlib import import_module, metadata
from pathlib import Path

import pytest

from cluster import needs_real_slurm
from packages import package, shell
from support import User

NOBODY = pwd.getpwnam("nobody")
PACKAGES = ("hpcflow", "hpcflow_fork", "hpcflow_slurm", "click", "cloudpickle", "msgspec", "yaml")


def copy_python(prefix):
    """This Python and hpcflow, since they may lie in a folder that only root can enter."""
    library = prefix / "lib" / "python{}.{}".format(*sys.version_info)
    unused = shutil.ignore_patterns("test", "*-packages", "config-*", "__pycache__", "idlelib", "ensurepip")
    shutil.copytree(sysconfig.get_path("stdlib"), library, ignore=unused)
    for shared in Path(sys.base_prefix, "lib").glob("libpython*.so*"):
        shutil.copy(shared, library.parent)
    for name in PACKAGES:
        shutil.copytree(Path(import_module(name).__file__).parent, library / name)
    (library / "hpcflow_bridge.dist-info").mkdir()
    (library / "hpcflow_bridge.dist-info/METADATA").write_text(
        f"Version: {metadata.version('hpcflow-bridge')}"
    )
    (prefix / "bin").mkdir()
    return shutil.copy(sys.executable, prefix / "bin/python")


@pytest.fixture
def home():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chown(folder, NOBODY.pw_uid, NOBODY.pw_gid)
        yield Path(folder)


@needs_real_slurm
def test_a_user_who_is_not_root_runs_beside_other_users_jobs(centre, home):
    centre.run("sacctmgr", "-i", "add", "user", "nobody", "account=tests", "MaxSubmitJobs=3")
    centre.run("sbatch", "--hold", "--output=/dev/null", "--wrap=true")
    others = centre.queue()
    python, user = copy_python(home / "python"), User(home)
    user.env = {**centre.env, "HOME": str(home), "PATH": os.defpath, "LD_LIBRARY_PATH": f"{home}/python/lib"}

    def hpcflow(*arguments):
        identity = {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid, "extra_groups": []}
        return user.finish(user.start(python, "-m", "hpcflow", *arguments, **identity)).stdout

    try:
        assert "submitted_jobs: 3" in Path(hpcflow("site", "init").strip()).read_text()
        assert "The site works" in hpcflow("doctor", "--site", "test")
        flow = package(user, shell("T", 'id -un >> "$INSTANCE_DIR/ledger"', replicate=20))
        hpcflow("submit", flow, "--site", "test", "--instance", user.instance)
        assert user.read("ledger") == "nobody\n" * 20
        assert centre.queue() == others
    finally:
        centre.clear()
