"""Packages whose results were recorded from st4sd-runtime-core, and the example."""

import json
import shutil
from pathlib import Path

import pytest

from support import REPOSITORY

CASES = Path(__file__).parent / "cases"
AWKWARD = "my run 100%j é $(x) 'q'"


def check_case(user, name):
    case = json.loads((CASES / name / "case.json").read_text())
    shutil.copytree(CASES / name, user.folder, dirs_exist_ok=True)
    user.instance = user.folder / AWKWARD
    done = user.submit(case["workflow"], *case["args"], "-j", "2", expect=None)
    assert (done.returncode == 0) == (case["exit"] == 0), done.stderr
    assert "Traceback" not in done.stderr
    found = {file: user.read(file).replace(str(user.instance), "$INSTANCE") for file in case["files"]}
    assert found == case["files"]
    assert not [file for file in case["absent"] if (user.instance / file).exists()]


@pytest.mark.parametrize("name", sorted(path.name for path in CASES.iterdir()))
def test_matches_st4sd_in_an_awkward_folder(user, name):
    check_case(user, name)


def test_a_loop_on_each_backend(anywhere):
    check_case(anywhere, "dowhile")


def test_sum_numbers(anywhere):
    anywhere.instance = anywhere.folder / "my run 100%j é"
    anywhere.write("seed.yaml", "global: {my_random_seed: 42}")
    done = anywhere.submit(REPOSITORY / "examples/sum-numbers", "-a", "seed.yaml")
    assert "TotalSum = 31" in done.stdout
    assert anywhere.status() == {"state": "done", "tasks": {**anywhere.status()["tasks"], "done": 9}}
    output = json.loads(anywhere.read("output/output.json"))["TotalSum"]
    assert (output["filepath"], output["final"]) == ("stages/stage2/Sum/out.stdout", "yes")
    assert "[TotalSum]\nfilename=out.stdout\n" in anywhere.read("output/output.txt")
    assert {"exit-status=Success", "total-progress=1.0"} <= set(
        anywhere.read("output/status.txt").split("\n")
    )
