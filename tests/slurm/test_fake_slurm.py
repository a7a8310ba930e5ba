"""One contract on the real Slurm and on the fake, so that tests which pass on the fake mean something."""

import os
import signal
import sys
from contextlib import closing

import pytest

from cluster import USES_FAKE, FakeCluster, needs_real_slurm
from hpcflow.backend import JobArray, SchedulerError, open_backend
from hpcflow.graph.resources import Resources
from hpcflow.site.model import NodeType, Shape, Site, Timing
from hpcflow.site.placement import place
from hpcflow.util.units import MIB
from packages import alive
from support import wait_until

WAIT = "while :; do sleep 0.05; done"


@pytest.fixture(scope="module", params=["fake", pytest.param("real", marks=needs_real_slurm)])
def cluster(request):
    if request.param == "real" or USES_FAKE:
        yield request.getfixturevalue("slurm")
    else:
        yield (fake := FakeCluster())
        fake.down()


class Scheduler:
    """The Slurm backend on one cluster."""

    def __init__(self, backend, folder):
        self.backend, self.folder = backend, folder

    def submit(self, script, count=1, token="hf-a", sbatch=None, **fields):
        self.backend.site.backend_keys = {"sbatch": sbatch or {}}
        fields = {"shape": place(self.backend.site, Resources()), "env": os.environ, **fields}
        command = ("bash", "-c", script)
        return self.backend.submit(
            JobArray(token=token, count=count, command=command, folder=str(self.folder), **fields)
        )

    def jobs(self):
        return self.backend.poll("hf-", {}).jobs

    def printed(self, name="hf-a_0", lines=1):
        """What a job has printed, without Slurm's own remarks, once there are so many lines."""

        def read():
            log = self.folder / f"{name}.out"
            text = log.read_text() if log.exists() else ""
            found = [line for line in text.split("\n")[:-1] if not line.startswith("slurmstepd")]
            return found if len(found) >= lines else None

        return wait_until(read)


@pytest.fixture
def scheduler(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    if isinstance(cluster, FakeCluster):
        monkeypatch.setenv("PATH", str(cluster.programs), prepend=os.pathsep)
    (folder := tmp_path / "100%a").mkdir()
    with closing(open_backend(Site(backend="slurm"))) as backend:
        backend.survey()
        yield Scheduler(backend, folder)
    cluster.clear()


def test_the_cluster_describes_itself(scheduler):
    site = scheduler.backend.site
    assert (scheduler.backend.cluster_info().name, site.limits.array_size) == ("test", 1001)
    assert {name: queue.max_time for name, queue in site.partitions.items()} == {"batch": 0, "debug": 300}
    for queue in site.partitions.values():
        assert queue.nodes == (NodeType(cores=2, memory=32000 * MIB, gpus=0, count=4),)
        assert (queue.default_memory, queue.whole_nodes) == (16000 * MIB, None)


def test_each_element_knows_its_job_and_keeps_off_the_avoided_nodes(scheduler):
    script = 'echo "$HPCFLOW_JOB_ID $HPCFLOW_JOB_INDEX $HPCFLOW_NODE $SLURM_MEM_PER_NODE $PWD"'
    shape = place(scheduler.backend.site, Resources(memory="3G"))
    ids = scheduler.submit(script, count=2, shape=shape, avoid=("n1", "n2", "n4"))
    for index, job in enumerate(ids):
        assert scheduler.printed(f"hf-a_{index}") == [f"{job} {index} n3 3072 {scheduler.folder}"]
    wait_until(lambda: not scheduler.jobs())
    scheduler.backend.cancel(ids)


def test_jobs_beyond_the_cores_wait_and_can_be_cancelled_alone(scheduler):
    ids = scheduler.submit(WAIT, count=6, shape=place(scheduler.backend.site, Resources(cpus=2)))

    def states():
        return sorted(job.state for job in scheduler.jobs().values())

    wait_until(lambda: states() == ["pending"] * 2 + ["running"] * 4)
    scheduler.backend.cancel(ids, pending_only=True)
    assert states() == ["running"] * 4


def test_cancel_sends_sigcont_then_sigterm_to_every_process_and_kills_the_rest(scheduler):
    child = (
        "import signal, time\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, both := [signal.SIGCONT, signal.SIGTERM])\n"
        "print(flush=True); signal.sigwait([signal.SIGTERM]); print(int(*signal.sigpending()), flush=True)\n"
        "open('signalled', 'w'); time.sleep(600)"
    )
    script = (
        f'trap : TERM; "$PYTHON" -c "{child}" & echo $! > pid; until [ -e signalled ]; do sleep 0.05; done'
    )
    ids = scheduler.submit(f"exec 2>/dev/null; {script}", env={**os.environ, "PYTHON": sys.executable})
    scheduler.printed()
    scheduler.backend.cancel(ids)
    assert scheduler.printed(lines=2)[1] == str(signal.SIGCONT.value)
    wait_until(lambda: not scheduler.jobs())
    wait_until(lambda: not alive(int((scheduler.folder / "pid").read_text())))


def test_a_requeued_job_keeps_its_id_and_appends_to_its_log(scheduler, cluster):
    [job] = scheduler.submit("echo $HPCFLOW_JOB_ID; exec sleep 600", sbatch={"requeue": True})
    scheduler.printed()
    cluster.run("scontrol", "requeue", job)
    wait_until(lambda: cluster.queue() == {job: "PENDING"})
    cluster.run("scontrol", "update", f"job={job}", "starttime=now")
    assert scheduler.printed(lines=2) == [job, job]


def test_pending_jobs_have_their_reasons(scheduler):
    scheduler.submit("true", token="hf-held", sbatch={"hold": True})
    scheduler.submit("true", token="hf-late", sbatch={"begin": "now+3600"})
    scheduler.submit("true", token="hf-long", shape=Shape(partition="debug"), time=3600)
    wait_until(lambda: all(job.reason for job in scheduler.jobs().values()))
    jobs = {token: job for (token, _), job in scheduler.jobs().items()}
    assert (jobs["hf-held"].reason, jobs["hf-late"].reason) == ("JobHeldUser", "BeginTime")
    assert [token for token, job in jobs.items() if job.hopeless] == ["hf-long"]


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"shape": Shape(partition="nope")}, "never", "invalid partition specified: nope"),
        ({"shape": Shape(memory=40000 * MIB)}, "never", "Requested node configuration is not available"),
        ({"count": 1002}, "array_size", "Invalid job array specification"),
    ],
)
def test_refusals_have_the_same_words(scheduler, fields, kind, words):
    refusal = scheduler.submit("true", **fields)
    assert refusal.kind == kind and words in refusal.message


def test_a_controller_that_hangs_is_no_empty_queue(scheduler, cluster):
    scheduler.backend.site.timing = Timing(command=1)
    cluster.freeze()
    try:
        with pytest.raises(SchedulerError):
            scheduler.jobs()
    finally:
        cluster.thaw()
