"""Instances that a release wrote open, whole, and resume. Never record one of these anew."""

from pathlib import Path

import pytest

from hpcflow.instance.manifest import FORMAT

RESULTS = {
    "flowir": ("stage0.Last", None, 7),
    "steps": ("main", {"x": 5}, 6),
    "branching": ("step-005", 0, 5),
}


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("front_end", RESULTS)
def test_a_recorded_run_resumes(user, version, front_end):
    user.run("tar", "--no-same-owner", "-xzf", Path(__file__).with_name(f"format-{version}.tar.gz"))
    user.instance = user.folder / front_end
    assert user.status()["state"] == "interrupted"
    finished = {name: row for name, row in user.tasks().items() if row["state"] == "done"}
    assert len(finished) >= 2
    user.hpcflow("report", user.instance, "-o", "report.html")

    user.hpcflow("resume", user.instance)
    last, output, count = RESULTS[front_end]
    rows = user.tasks()
    assert user.status() == {"state": "done", "tasks": {"done": count}}
    assert rows[last]["output"] == output
    assert {name: rows[name] for name in finished} == finished
    if front_end == "flowir":
        assert user.read("stages/stage0/Last/out.stdout") == "0 2 4\n"


def test_a_later_format_is_refused_with_the_remedy(user):
    user.write("later/.hpcflow/manifest.json", f'{{"format": {FORMAT + 1}}}')
    assert "Upgrade hpcflow" in user.hpcflow("status", "later", expect=2).stderr
