"""A LocalCluster, and what holds for every manager."""

import os
import signal
import socket
import ssl
import stat
import sys
import urllib.request

import psutil
import pytest

from hpcflow.backend import Listed
from hpcflow.site.model import Site
from hpcflow_dask import Backend, backend
from hpcflow_dask.manager_dir import CancelJobs, ManagerConfig, ManagerDir, ManagerStatus, StartJobs
from packages import alive, gate, held_tasks, package, runner_of, shell
from support import wait_until


def listening(pid):
    return [c.laddr for c in psutil.Process(pid).net_connections() if c.status == psutil.CONN_LISTEN]


def greeting(address, keys):
    """What a Dask server first says to a client with the keys in that folder."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if keys:
        context.load_cert_chain(keys / "cert.pem", keys / "key.pem")
    try:
        with socket.create_connection(address, 30) as plain, context.wrap_socket(plain) as secured:
            return secured.recv(1)
    except (ssl.SSLError, ConnectionError):
        return b""


def test_only_this_runs_private_keys_open_its_ports(user):
    flow, runs = package(user, gate("A")), []
    for name in ("one", "two"):
        user.instance = user.folder / name
        head = user.start_submit(flow, umask=0)
        held_tasks(user, 1)
        runs.append((head, user.instance, *user.manager()))
    (_, _, keys, manager), (_, _, other_keys, _) = runs
    assert stat.S_IMODE((keys / "key.pem").stat().st_mode) == 0o600
    ports = listening(manager)
    assert [port.ip for port in ports] == ["127.0.0.1"] * 2  # the scheduler and the worker, and no HTTP
    for port in ports:
        assert greeting(port, keys)
        assert not greeting(port, other_keys)
        assert not greeting(port, None)
    for head, instance, keys, manager in runs:
        (instance / "open").touch()
        user.finish(head)
        assert not keys.exists()
        wait_until(lambda: not alive(manager))  # noqa: B023


def test_a_dashboard_is_served_where_the_site_asks(user):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    user.site({"dashboard": address})
    user.start_submit(package(user, gate("A")))
    held_tasks(user, 1)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(f"http://{address}/health", timeout=30).read() == b"ok"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_cluster_that_dies_takes_its_runner_along_and_is_replaced(user, number):
    head = user.start_submit(package(user, gate("A", shutdownOn=["Killed", "Cancelled"])))
    [task] = held_tasks(user, 1)
    runner = runner_of(task)
    os.kill(user.manager()[1], number)
    held_tasks(user, 2)
    wait_until(lambda: not (alive(task) or alive(runner)))
    (user.instance / "open").touch()
    user.finish(head)
    assert user.tasks()["stage0.A"]["attempts"] == 2
    assert not list(user.instance.glob(".hpcflow/jobs/dask-*"))


def test_a_manager_leaves_once_its_head_and_its_jobs_are_gone(user):
    user.site({}, timing={"idle": 0.1})
    head = user.start_submit(package(user, gate("A")))
    held_tasks(user, 1)
    folder, manager = user.manager()
    head.kill()
    (user.instance / "open").touch()
    wait_until(lambda: not alive(manager))
    assert not folder.exists()
    user.hpcflow("resume")
    assert len(held_tasks(user, 1)) == 1


def test_a_task_too_big_for_this_machine_runs_as_on_fork(user):
    user.site({"cores": 2}, setup=["export GREETING=hello"])
    big = shell("Big", "echo $HPCFLOW_CPUS $GREETING", after="A", resources={"numberThreads": 64})
    user.submit(package(user, shell("A", "true"), big, shell("C", "true", after="Big")))
    assert user.read("stages/stage0/Big/out.stdout") == "64 hello\n"


def test_a_task_across_nodes_is_refused_before_anything_starts(user):
    wide = shell("Wide", "true", resources={"numberProcesses": 4, "ranksPerNode": 2})
    printed = user.submit(package(user, wide), expect=2).stderr
    assert "stage0.Wide" in printed
    assert "1 node at most" in printed
    assert not user.instance.exists()


def test_a_missing_extra_is_named_and_fork_needs_none(user):
    hide = "import sys; sys.modules.update(dask=None, distributed=None, dask_jobqueue=None)"
    user.write("bare/sitecustomize.py", hide)
    user.env["PYTHONPATH"] = str(user.folder / "bare")
    flow = package(user, shell("A", "true"))
    assert f"{sys.executable} -m pip install '.[dask]'" in user.submit(flow, expect=2).stderr
    user.options = []
    user.submit(flow)


def test_a_manager_on_another_host_counts_while_its_report_moves(tmp_path, monkeypatch):
    directory = ManagerDir.create(str(tmp_path), ManagerConfig(Site(), "1.1@elsewhere"))
    directory.write("process", b"2.2@elsewhere")
    directory.add_request(StartJobs("hf1-1", 1, "dask", 1))
    head = Backend(Site())
    head.attach(str(tmp_path), {})
    assert head.poll("hf1-", {}).jobs == {("hf1-1", 0): Listed("hf1-1_0", "pending")}
    head.cancel(["hf1-1_0", "hf1-9_0"])
    assert directory.requests(0)[0][-1] == CancelJobs(["hf1-1_0"], pending_only=False)

    monkeypatch.setattr(backend, "MANAGER_LEASE", 1e-9)
    directory.publish(ManagerStatus(beat=1))
    assert head.poll("hf1-", {}).jobs
    assert not head.poll("hf1-", {}).jobs
    assert not list(tmp_path.iterdir())
