"""The project works when installed as users install it, away from the checkout."""

import subprocess
import sys

import pytest

from cluster import graphviz, installed, needs_real_slurm, require
from support import PROGRAMS, REPOSITORY

EXAMPLE = REPOSITORY / "examples" / "sum-numbers"


def uv(user, *args):
    subprocess.run([PROGRAMS / "uv", "--quiet", *args], cwd=user.folder, check=True)


def build_wheel(user):
    uv(user, "build", "--out-dir", "dist", "--python", sys.executable, REPOSITORY)  # by way of an sdist
    [wheel] = (user.folder / "dist").glob("*.whl")
    return wheel


def install(user, requirement):
    """Install into an environment of the user's own, which is then the only one on their PATH."""
    uv(user, "venv", "--allow-existing", "--python", sys.executable, "elsewhere")
    lock = REPOSITORY / "requirements.lock"
    uv(user, "pip", "install", "--python", "elsewhere", "--constraint", lock, requirement)
    user.env["PATH"] = f"{user.folder}/elsewhere/bin:/usr/bin:/bin"


@needs_real_slurm
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_example_on_slurm(user, slurm, source):
    require(installed("git") and (REPOSITORY / ".git").exists(), "needs git, and a clone")
    user.env.update(slurm.env)
    from_git = f"hpcflow-bridge[graph] @ git+{REPOSITORY.as_uri()}"
    install(user, build_wheel(user) if source == "wheel" else from_git)
    assert "perlmutter" in user.hpcflow("site", "list").stdout
    user.submit(EXAMPLE, "--set", "my_random_seed=42", "--backend", "slurm")
    assert user.read("stages/stage2/Sum/out.stdout").strip() == "31"
    assert all("_" in row["job"] for row in user.tasks().values())


def test_only_laying_out_a_graph_needs_the_extra(user):
    def report():
        user.hpcflow("report", "-o", "report.html")
        return (user.folder / "report.html").read_text()

    wheel = build_wheel(user)
    install(user, wheel)
    assert "No module named 'pygraphviz'" in user.run("python", "-c", "import pygraphviz", expect=1).stderr
    assert "TotalSum = 31" in user.submit(EXAMPLE, "--set", "my_random_seed=42").stdout

    for name in ("graph.html", "graph.svg"):
        message = user.hpcflow("graph", "-o", name, expect=1).stderr
        assert message.startswith("error: drawing a graph needs pygraphviz")
        assert f"{user.folder}/elsewhere/bin/python" in message and "-m pip install 'pygraphviz" in message
        assert not (user.folder / name).exists()
    user.hpcflow("graph", "-o", "graph.dot")
    assert (user.folder / "graph.dot").read_text().startswith("digraph")
    page = report()
    assert "TotalSum" in page
    assert "drawing a graph needs pygraphviz" in page

    graphviz()
    install(user, f"{wheel}[graph]")
    user.hpcflow("graph", "-o", "graph.svg")
    assert (user.folder / "graph.svg").read_text().startswith("<svg")
    assert 'class="graph scroll"' in report()
