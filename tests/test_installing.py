"""The project works when installed as users install it, away from the checkout."""

import subprocess
import sys

import pytest

from cluster import installed, require
from support import PROGRAMS, REPOSITORY


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_example_on_slurm(user, slurm, source):
    require(installed("git") and (REPOSITORY / ".git").exists(), "needs git, and a clone")

    def uv(*args):
        subprocess.run([PROGRAMS / "uv", "--quiet", *args], cwd=user.folder, check=True)

    if source == "wheel":
        uv("build", "--out-dir", "dist", "--python", sys.executable, REPOSITORY)  # by way of an sdist
        [requirement] = (user.folder / "dist").glob("*.whl")
    else:
        requirement = f"git+{REPOSITORY.as_uri()}"
    uv("venv", "--python", sys.executable, "elsewhere")
    uv(
        "pip",
        "install",
        "--python",
        "elsewhere",
        "--constraint",
        REPOSITORY / "requirements.lock",
        requirement,
    )
    user.env.update(slurm.env, PATH=f"{user.folder}/elsewhere/bin:/usr/bin:/bin")
    assert "perlmutter" in user.hpcflow("site", "list").stdout
    example = REPOSITORY / "examples" / "sum-numbers"
    user.submit(example, "--set", "my_random_seed=42", "--backend", "slurm")
    assert user.read("stages/stage2/Sum/out.stdout").strip() == "31"
    assert all("_" in row["job"] for row in user.tasks().values())
