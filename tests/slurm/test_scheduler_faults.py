"""A scheduler that is slow, wrapped, down or forgetful."""

import os
import signal

import pytest

from packages import gate, held_tasks, package, runner_of, shell, use_quick_site
from support import wait_until

NOTE = 'echo %(replica)s >> "$INSTANCE_DIR/ledger"'
TIMED_OUT = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2"


def run_four(user):
    user.submit(package(user, shell("T", NOTE, replicate=4)))
    assert sorted(user.ledger()) == ["0", "1", "2", "3"]
    assert user.cluster.queue() == {}


def finish_at_first_attempt(user, head):
    (user.instance / "open").touch()
    user.finish(head)
    assert {task["attempts"] for task in user.tasks().values()} == {1}


def await_polls(user, count):
    so_far = len(user.spy.calls("squeue"))
    wait_until(lambda: len(user.spy.calls("squeue")) >= so_far + count)


@pytest.mark.parametrize(
    "first_call",
    [
        pytest.param(f'$real "$@" >/dev/null; {TIMED_OUT}; exit 1', id="fails, yet the job exists"),
        pytest.param(f"{TIMED_OUT}; exit 1", id="fails, and no job exists"),
        pytest.param('tee $0.in | $real "$@" >/dev/null; $real "$@" <$0.in; exit', id="submits twice"),
        pytest.param('$real "$@" >/dev/null; echo Thank you; exit', id="gives no id"),
        pytest.param("exec sleep 600", id="hangs"),
        pytest.param("echo 'sbatch: error: Slurm is busy, try again' >&2; exit 1", id="is busy"),
    ],
)
def test_each_task_runs_once_whatever_sbatch_does(user, first_call):
    use_quick_site(user, command=3)
    user.spy.wrap("sbatch", f"if ((call == 1)); then {first_call}; fi")
    run_four(user)


def test_a_banner_is_not_taken_for_the_job_id(user):
    user.spy.wrap("sbatch", 'echo "Welcome, user 4711"; echo 99999 >&2; $real "$@"; echo "12 SUs left"; exit')
    head = user.start_submit(package(user, gate("T")))
    held_tasks(user, 1)
    [job] = user.cluster.queue()
    finish_at_first_attempt(user, head)
    assert user.tasks()["stage0.T"]["job"] == job


def test_a_job_is_followed_and_cancelled_on_the_cluster_that_took_it(member):
    use_quick_site(member, poll=0.5)
    # To the head, the real cluster is now another than its own.
    member.spy.wrap("scontrol", '$real "$@" | sed "s/^ClusterName.*/ClusterName = home/"; exit')
    member.spy.wrap("sbatch", 'set -- --clusters=test "$@"')
    member.spy.wrap("squeue", 'set -- "${@/home,/}"')
    head = member.start_submit(package(member, gate("T")))
    held_tasks(member, 1)
    await_polls(member, 2)
    head.send_signal(signal.SIGINT)
    member.finish(head, expect=1)
    assert "--clusters=home,test" in member.spy.calls("squeue")[0]
    assert "--clusters=test" in member.spy.calls("scancel")[0]
    assert member.cluster.queue() == {}


def test_a_failed_query_changes_nothing(user):
    use_quick_site(user, poll=0.5)
    user.spy.wrap("squeue", f"[[ -e {user.instance}/open ]] || {{ echo 'error: timed out' >&2; exit 1; }}")
    head = user.start_submit(package(user, gate("T")))
    held_tasks(user, 1)
    await_polls(user, 8)
    finish_at_first_attempt(user, head)
    assert len(user.spy.calls("sbatch")) == 1


def test_a_run_outlives_its_controller(newcomer, start_cluster):
    user = newcomer.join(start_cluster("MessageTimeout=2", nodes=1))
    use_quick_site(user, poll=0.5)
    head = user.start_submit(package(user, gate("T")))
    held_tasks(user, 1)
    user.cluster.freeze()
    await_polls(user, 2)
    user.cluster.thaw()
    finish_at_first_attempt(user, head)


def test_a_job_that_slurm_has_forgotten_is_lost_without_accounting(newcomer, start_cluster):
    user = newcomer.join(start_cluster("MinJobAge=2", nodes=1))
    use_quick_site(user)
    head = user.start_submit(package(user, gate("T")))
    [task] = held_tasks(user, 1)
    head.kill()
    os.kill(runner_of(task), signal.SIGKILL)
    wait_until(lambda: not user.cluster.run("squeue", "-h", "--states=all"))
    (user.instance / "open").touch()
    user.hpcflow("resume")
    assert user.tasks()["stage0.T"]["attempts"] == 2
    assert not user.spy.calls("sacct")


@pytest.mark.parametrize(("answer", "memory"), [("", "3072M"), ("$job.batch|OUT_OF_MEMORY", "6144M")])
def test_accounting_only_names_a_cause_of_death(member, answer, memory):
    use_quick_site(member, "tasks: {T: {memory: 3G}}")
    member.spy.wrap("sacct", f'job=${{4#--jobs=}}; echo "{answer}"; exit')
    head = member.start_submit(package(member, gate("T")))
    os.kill(runner_of(held_tasks(member, 1)[0]), signal.SIGKILL)
    (member.instance / "open").touch()
    member.finish(head)
    assert len(member.spy.calls("sacct")) == 1
    assert member.spy.submissions()[-1]["mem"] == memory


def test_a_job_moved_to_a_hidden_partition_is_still_seen(member):
    use_quick_site(member, "sbatch: {hold: true}", poll=0.5)
    head = member.start_submit(package(member, gate("T")))
    [job] = wait_until(member.cluster.queue)
    member.cluster.run("scontrol", "update", f"job={job}", "partition=hidden")
    member.cluster.run("scontrol", "release", job)
    held_tasks(member, 1)
    await_polls(member, 4)
    finish_at_first_attempt(member, head)
    assert "--all" in member.spy.calls("squeue")[0] and len(member.spy.calls("sbatch")) == 1


def test_markers_and_not_polls_drive_a_run(user):
    use_quick_site(user, poll=3600, soonest_poll=3600, heartbeat=600)
    user.spy.wrap(
        "squeue", f"ls {user.instance}/ledger >> {user.folder}/seen || echo early >> {user.folder}/seen"
    )
    first = shell("A", "true", replicate=8)
    user.submit(package(user, first, shell("B", 'touch "$INSTANCE_DIR/ledger"', after="A", aggregate=True)))
    assert "early" not in (user.folder / "seen").read_text()


def test_the_users_slurm_variables_neither_hide_nor_reshape_jobs(member):
    use_quick_site(member, poll=0.5)
    member.env.update(
        SBATCH_ACCOUNT="tests",
        SBATCH_TIMELIMIT="1",
        SBATCH_JOB_NAME="mine",
        SBATCH_WAIT="1",
        SBATCH_EXPORT="NONE",
        SQUEUE_PARTITION="debug",
        SQUEUE_STATES="PENDING",
    )
    head = member.start_submit(package(member, gate("T", walltime=10)))
    held_tasks(member, 1)
    await_polls(member, 4)
    assert member.cluster.run("squeue", "-h", "-o", "%a %l") == "tests 15:00\n"
    finish_at_first_attempt(member, head)
    [call] = member.spy.calls("sbatch")
    assert len({word.partition("=")[0] for word in call}) == len(call)


@pytest.mark.parametrize("name", ["a b %j 100%", "back\\slash %a", "'$(false)\"; é"])
def test_a_job_has_its_log_whatever_the_folder_is_called(user, name):
    use_quick_site(user, "setup: [echo set up]")
    user.instance = user.folder / name
    user.submit(package(user, shell("T", "true")))
    assert [log.read_text() for log in (user.instance / ".hpcflow/jobs").glob("*.out")] == ["set up\n"]
