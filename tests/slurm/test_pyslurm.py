"""Submit, poll and cancel through pyslurm. Most of these run only where it imports."""

import signal
from importlib.util import find_spec

import pytest

from cluster import USES_FAKE
from packages import gate, held_tasks, package, shell, use_quick_site
from support import wait_until

PYSLURM = "slurm: {interface: pyslurm}"
needs_pyslurm = pytest.mark.skipif(
    USES_FAKE or not find_spec("pyslurm"), reason="needs pyslurm, and the real Slurm"
)


def used_commands(user):
    return {call[0] for call in user.spy.calls()} - {"scontrol", "srun"}


@pytest.mark.parametrize(
    ("module", "cause"),
    [("__version__ = '17.11.0'", "does not match"), ("raise ImportError('no libslurm')", "no libslurm")],
)
def test_an_unfit_pyslurm_is_refused_and_not_offered(user, module, cause):
    user.env["PYTHONPATH"] = str(user.write("lib/pyslurm.py", module).parent)
    use_quick_site(user, PYSLURM)
    assert cause in user.submit(package(user, shell("T", "true")), expect=2).stderr
    assert "pyslurm" not in user.hpcflow("site", "init", "-o", "-").stdout


@needs_pyslurm
def test_site_init_offers_it_and_doctor_passes(user):
    assert "interface: pyslurm" in user.hpcflow("site", "init", "-o", "-").stdout
    use_quick_site(user, PYSLURM)
    user.hpcflow("doctor", *user.options)
    assert not used_commands(user)


@needs_pyslurm
def test_a_run_needs_none_of_slurms_commands(user):
    use_quick_site(user, PYSLURM, poll=0.5)
    flow = package(user, shell("T", 'sleep 0.2; echo %(replica)s >> "$INSTANCE_DIR/ledger"', replicate=100))
    user.submit(flow)
    assert sorted(map(int, user.ledger())) == list(range(100))
    assert {task["attempts"] for task in user.tasks().values()} == {1}
    assert user.cluster.queue() == {} and not used_commands(user)


@needs_pyslurm
def test_running_and_pending_elements_are_followed_and_cancelled(user):
    use_quick_site(user, PYSLURM)
    head = user.start_submit(package(user, gate("T", replicate=12)))
    held_tasks(user, 8)
    wait_until(lambda: "Resources" in "".join(p.read_text() for p in user.instance.glob(".hpcflow/heads/*")))
    assert sorted(user.cluster.queue().values()) == ["PENDING"] * 4 + ["RUNNING"] * 8
    head.send_signal(signal.SIGINT)
    user.finish(head, expect=1)
    assert user.cluster.queue() == {} and not used_commands(user)


@needs_pyslurm
@pytest.mark.parametrize("whole", ["true", "false"])
def test_both_ways_make_the_same_job(newcomer, start_cluster, whole):
    user = newcomer.join(start_cluster(gpus=2))
    fields = "Account,Partition,TimeLimit,NumNodes,NumCPUs,cpus-per-task,tres-alloc:200,Requeue,Comment"
    jobs = []
    for interface in ("commands", "pyslurm"):
        user.instance, user.options = user.folder / interface, ["--backend", "slurm"]
        use_quick_site(
            user,
            f"slurm: {{interface: {interface}}}",
            "account: tests\nsbatch: {comment: a b}\nlimits: {submitted_jobs: 1}",
            f"partitions: {{batch: {{whole_nodes: {whole}}}}}",
            "tasks: {'T*': {cpus: 2, gpus: 1, memory: 3G, time: 10}}",
        )
        head = user.start_submit(package(user, gate("T", replicate=2)))
        held_tasks(user, 2 if whole == "true" else 1)
        jobs.append(user.cluster.run("squeue", "-h", "-O", fields).split())
        (user.instance / "open").touch()
        user.finish(head)
    assert jobs[0] == jobs[1]


@needs_pyslurm
@pytest.mark.parametrize(
    ("line", "words"), [("partition: nope", "Invalid partition"), ("sbatch: {bb: x}", "cannot pass on --bb")]
)
def test_refusals_reach_the_user(user, line, words):
    use_quick_site(user, PYSLURM, line)
    assert words in user.submit(package(user, shell("T", "true")), expect=1).stderr
