"""`site init`, `doctor` and `--dry-run`."""

import signal
import sys

import pytest

from cluster import needs_real_slurm
from packages import package, shell, use_quick_site
from support import PROGRAMS, wait_until


@needs_real_slurm
def test_site_init_writes_a_file_that_runs_and_whose_examples_are_valid(member):
    member.hpcflow("site", "init")
    path = member.folder / "config/hpcflow/sites/test.yaml"
    text = path.read_text()
    assert "array_size: 11" in text and "whole_nodes: true" in text and "# account: root or tests" in text
    assert text.count("automatic: false") == 2
    assert "already exists" in member.hpcflow("site", "init", expect=2).stderr
    member.options = ["--site", "test"]
    member.submit(package(member, shell("T", "true")))
    examples = [line[2:] for line in text.splitlines() if line.startswith("# ") and not line.endswith(".")]
    member.hpcflow("site", "show", member.write("all.yaml", "\n".join([text, *examples])))


def test_site_init_writes_nothing_if_slurm_does_not_answer(user):
    user.spy.wrap("scontrol", "exit 1")
    assert "did not describe the cluster" in user.hpcflow("site", "init", expect=1).stderr
    assert not (user.folder / "config").exists()


@pytest.mark.parametrize("site", ["test-cluster", "local"])
def test_doctor_proves_a_site_with_one_job_and_leaves_nothing(user, site):
    before = set(user.folder.iterdir())
    report = user.hpcflow("doctor", "--site", site).stdout
    assert "markers arrive" in report and "FAILED" not in report
    assert len(user.spy.calls("sbatch")) == (site != "local")
    assert set(user.folder.iterdir()) == before
    user.cluster.wait_until_empty()


@pytest.mark.parametrize(
    ("line", "cause", "fix"),
    [
        ("python: /nowhere/python", "does not start on the node", "set `python`"),
        ("python: {bare}", "cannot import hpcflow", "Install hpcflow"),
        ("setup: [module load nothing]", "failed: module load nothing", "Correct `setup`"),
        ("setup: [exit]", "ended during its set-up", "Correct `setup`"),
        ("partition: nope", "Invalid partition", "check `partitions`"),
        ("partitions: {{debug: {{min_time: 10, max_time: 1h}}}}", "can never start: Partition", "`max_time`"),
        ("sbatch: {{hold: true}}", "still in the queue (JobHeld", "--wait"),
    ],
)
def test_doctor_says_what_to_change(user, line, cause, fix):
    bare = user.write("bare", f'#!/bin/sh\nexec {sys.executable} -IS "$@"\n')
    use_quick_site(user, line.format(bare=bare))
    report = user.hpcflow("doctor", *user.options, "--wait", 0 if "hold" in line else 2, expect=1).stdout
    assert cause in report and fix in report
    user.cluster.wait_until_empty()


def test_doctor_finds_a_folder_that_nodes_lack(user):
    use_quick_site(user)
    moved = "hpcflow-doctor/elsewhere"
    user.spy.wrap("sbatch", f'sed s/{moved}/g | $real "${{@/{moved}}}"; exit')
    assert "does not share" in user.hpcflow("doctor", *user.options, expect=1).stdout


def test_doctor_finds_a_folder_that_nodes_cannot_write_to(user):
    use_quick_site(user, "setup: [ln -s nowhere markers]")
    report = user.hpcflow("doctor", *user.options, expect=1).stdout
    assert "cannot write its markers" in report and "FileExistsError" in report
    assert "write_errno" not in report


def test_doctor_on_a_host_without_slurm_offers_this_machine(newcomer):
    newcomer.env["PATH"] = str(PROGRAMS)
    report = newcomer.hpcflow("doctor", "--backend", "slurm", expect=1).stdout
    assert "with Slurm's commands on PATH" in report and "give --backend fork" in report


def test_an_interrupted_doctor_cancels_its_job(user):
    use_quick_site(user, "sbatch: {hold: true}")
    doctor = user.start("hpcflow", "doctor", *user.options)
    wait_until(lambda: user.spy.calls("squeue"))
    doctor.send_signal(signal.SIGINT)
    user.finish(doctor, expect=1)
    assert user.cluster.queue() == {}


@needs_real_slurm
def test_a_dry_run_shows_the_jobs_of_the_real_run_and_submits_nothing(member):
    use_quick_site(member, "partition: whole", "limits: {submitted_jobs: 2}", idle=36)
    flow = package(member, shell("T", "true", replicate=16, walltime=60))
    shown = member.submit(flow, "--dry-run").stdout
    assert not member.spy.calls("sbatch") and not member.instance.exists()
    assert "1 array of 2 jobs in whole, each with 2 nodes, 8 cores" in shown
    assert "At most 16.2 core-hours" in shown  # 16 tasks of an hour, and 16 cores idle for 36 s
    member.submit(flow)
    real = [
        word for word in member.spy.calls("sbatch")[0] if ".hpcflow" not in word and "job-name" not in word
    ]
    assert set(real) <= set(shown.split())


@pytest.mark.parametrize(("centre", "jobs"), [("frontier", 8), ("lumi", 220), ("stampede3", 60)])
def test_a_hundred_thousand_tasks_keep_to_a_centres_limit(user, centre, jobs):
    user.options = ["--site", centre]
    flow = package(user, shell("T", "true", replicate=100_000, walltime=60))
    assert f"1 array of {jobs} jobs" in user.submit(flow, "--dry-run").stdout
