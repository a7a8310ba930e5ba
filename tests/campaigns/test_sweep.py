import contextlib
from xml.etree import ElementTree

import pytest

from cluster import installed, require
from launch.network import Network, PrivateCluster, PrivateUser
from packages import use_quick_site


@pytest.fixture(params=["fork", "slurm"])
def with_mpi(request, tmp_path):
    require(installed("orterun") or installed("prterun"), "this test needs the package openmpi-bin")
    require(installed("modulecmd"), "this test needs the package environment-modules")
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Network()))
        user = PrivateUser(tmp_path, network)
        user.options = ["--backend", request.param]
        user.env["MODULEPATH"] = str(tmp_path / "modules")
        if request.param == "slurm":
            cluster = PrivateCluster(network, nodes=2, cpus=4)
            stack.callback(cluster.down)
            user.env.update(cluster.env)
        yield user
        user.clean_up()


def test_the_sweep_names_its_failed_rows_and_plots_the_rest(with_mpi, copy_example, full_size):
    user = with_mpi
    copy_example("sweep")
    if not full_size:
        use_quick_site(user, idle=1)
    rows, failing = (200, ["row003", "row077", "row158"]) if full_size else (5, ["row003"])
    table = (user.folder / "rows.csv").read_text().splitlines()[: rows + 1]
    (user.folder / "rows.csv").write_text("\r\n".join(table), encoding="utf-8-sig")  # as Excel saves it

    head = user.start("python", "sweep.py", "run", "--instance", user.instance, *user.options)
    _, said = head.communicate()
    assert head.returncode == 0, said
    assert f"failed, which the workflow allows: {', '.join(f'main.{row}' for row in failing)}\n" in said
    assert "diverged" in user.hpcflow("logs", "row003").stdout
    plot = ElementTree.parse(user.folder / "results/resonance.svg")
    assert len(plot.findall("{*}circle")) == rows - len(failing)
    tasks = user.tasks()
    assert tasks["main.row001"]["output"]["amplitude"] == pytest.approx(1, abs=0.01)

    user.hpcflow("resume", user.instance)
    assert user.tasks() == tasks

    (user.folder / "rows.csv").write_text("\n".join(table).replace(",2.5", ",0.05"))
    user.hpcflow("resume", user.instance, "--update")
    ran = {name for name, task in user.tasks().items() if task != tasks[name]}
    assert ran == {"main", "main.Plot", *(f"main.{row}" for row in failing)}
    assert len(ElementTree.parse(user.folder / "results/resonance.svg").findall("{*}circle")) == rows
