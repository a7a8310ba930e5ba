import os
import shutil

import pytest

from campaigns.kernel import Kernel
from support import REPOSITORY


@pytest.fixture
def full_size():
    """FULL_SIZE=1 runs the examples at the sizes that the manual gives."""
    return bool(os.environ.get("FULL_SIZE"))


@pytest.fixture
def copy_example(tmp_path):
    def copy(name):
        litter = shutil.ignore_patterns("*.instance", "envs", "reads", "results", "__pycache__")
        shutil.copytree(REPOSITORY / "examples" / name, tmp_path, dirs_exist_ok=True, ignore=litter)

    return copy


@pytest.fixture
def start_kernel(user):
    kernels = []

    def start():
        kernels.append(Kernel(user))
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.stop(now=True)
    for instance in user.folder.glob("*.instance"):  # a detached run would outlive a test that fails
        if any(not log.with_suffix(".closed").exists() for log in instance.glob(".hpcflow/heads/*.log")):
            user.hpcflow("cancel", instance, expect=None)
