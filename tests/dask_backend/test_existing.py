"""A scheduler and workers that the user has started."""

import json
import socket

import pytest
from distributed import Security

from packages import alive, gate, held_tasks, package, process_fields, runner_of, shell
from support import wait_until

QUIET = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
WITHOUT_HPCFLOW = ("--preload", "import sys; sys.modules.update(hpcflow=None, hpcflow_dask=None)")


class OwnCluster:
    def __init__(self, user, *options):
        self.user, self.options = (
            user,
            ("--scheduler-file", "scheduler.json", *QUIET, *WITHOUT_HPCFLOW, *options),
        )
        self.processes = []
        self.scheduler = self._start("scheduler", "--port", 0)
        file = user.folder / "scheduler.json"
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add_worker(self, threads, *options):
        worker = self._start("worker", "--no-nanny", "--nthreads", threads, *options)
        wait_until(lambda: "Registered to" in worker.log.read_text())
        return worker

    def _start(self, role, *options):
        log = self.user.write(f"{role}-{len(self.processes)}.log", "")
        with log.open("w") as file:
            process = self.user.start("dask", role, *self.options, *options, stdout=file, stderr=file)
        process.log = log
        self.processes.append(process)
        return process


@pytest.fixture
def start_dask(user):
    clusters = []

    def start(*options):
        clusters.append(OwnCluster(user, *options))
        return clusters[-1]

    yield start
    user.started = [process for process in user.started if process.args[0] != "dask"]
    user.clean_up()
    for process in (process for cluster in clusters for process in cluster.processes):
        process.kill()
        process.wait()


def test_tasks_get_the_users_environment_and_the_workers_gpus_and_lifetime(user, start_dask):
    keys = Security.temporary()
    cert, key = user.write("cert.pem", keys.tls_ca_file), user.write("key.pem", keys.tls_client_key)
    user.env.update(CUDA_VISIBLE_DEVICES="5", OMP_NUM_THREADS="1")
    cluster = start_dask("--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key, "--protocol", "tls")
    user.site(
        {"address": cluster.address, "tls": {"ca_file": "cert.pem", "cert": "cert.pem", "key": "key.pem"}}
    )
    line = (
        "echo $MINE $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS $(((${HPCFLOW_JOB_END%.*} - $(date +%s)) / 500))"
    )
    flow = package(user, shell("Small", "true"), shell("Big", line, resources={"numberThreads": 3}))
    assert "has no workers" in user.submit(flow, expect=2).stderr
    workers = [cluster.add_worker(1), cluster.add_worker(3, "--lifetime", "1000s")]
    del user.env["OMP_NUM_THREADS"]
    user.env.update(CUDA_VISIBLE_DEVICES="0", MINE="mine")
    user.submit(flow)
    assert user.read("stages/stage0/Big/out.stdout") == "mine 5 3 1\n"
    assert all(process.poll() is None for process in (cluster.scheduler, *workers))


def test_a_worker_that_dies_loses_no_task_and_a_scheduler_that_dies_stops_the_run(user, start_dask):
    cluster = start_dask()
    workers = {worker.pid: worker for worker in (cluster.add_worker(1), cluster.add_worker(1))}
    user.site({"address": "scheduler.json"}, timing={"grace": 1, "command": 10})
    head = user.start_submit(package(user, gate("A", shutdownOn=["Killed", "Cancelled"])))
    [first] = held_tasks(user, 1)
    workers[int(process_fields(runner_of(first))[1])].kill()
    _, second = held_tasks(user, 2)
    assert not alive(first)
    cluster.scheduler.kill()
    assert "the Dask scheduler has gone" in user.finish(head, expect=1).stderr
    wait_until(lambda: not alive(second))

    (user.folder / "scheduler.json").unlink()
    start_dask().add_worker(1)
    (user.instance / "open").touch()
    user.hpcflow("resume")
    assert user.tasks()["stage0.A"]["attempts"] == 3


def test_a_scheduler_that_is_not_there_is_named_before_anything_starts(user):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        user.site({"address": address}, timing={"command": 0.5})
        printed = user.submit(package(user, shell("A", "true")), expect=2).stderr
    assert f"cannot reach the Dask scheduler at {address}" in printed
    assert not user.instance.exists()
