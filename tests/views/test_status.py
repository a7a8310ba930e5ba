import json
import re
import shutil

import pytest

from support import wait_until


def status_showing(user, *parts):
    def look():
        text = user.hpcflow("status", user.instance, expect=None).stdout
        return all(part in text for part in parts) and text

    return wait_until(look)


def test_a_finished_run_has_a_row_for_each_group(sums):
    text = sums.hpcflow("status").stdout
    assert "sum-numbers on fork: done after" in text
    assert re.search(r"stage1\.ExtractRow +━+ +3/3\n", text)
    assert "9/9 done" in text
    assert "\x1b" not in text
    assert sums.status() == {"state": "done", "tasks": {"done": 9}}


def test_the_visits_of_a_loop_share_a_row(collatz):
    assert re.search(r"iteration-\*/parity +━+ +5/5", collatz.hpcflow("status").stdout)


def test_it_says_why_work_waits_and_when_the_head_has_gone(gated):
    head = gated.start_submit("gated", "-j", "1")
    text = status_showing(gated, "1 running, 2 queued")
    assert f"The head is alive (process {head.pid} on" in text
    assert "waits for a free core (-j 1)" in text
    assert re.search(r"stage0\.Last .* waits for stage0\.Work\n", text)
    assert "stage0.Last: waiting, waits for stage0.Work" in gated.hpcflow("view", "Last").stdout
    head.kill()
    head.wait()
    text = status_showing(gated, "interrupted")
    assert "The head has gone" in text
    assert "hpcflow resume run.instance" in text


def test_it_gives_slurms_reason_and_the_submit_limit(gated, slurm):
    gated.env.update(slurm.env)
    gated.write(
        "site.yaml",
        """
        backend: slurm
        limits: {submitted_jobs: 2}
        timing: {poll: 1, soonest_poll: 1}
        sbatch: {begin: now+3600}
        """,
    )
    head = gated.start_submit("gated", "--site", "site.yaml")
    text = status_showing(gated, "jobs: 2 pending (BeginTime)")
    assert (
        "2 jobs in the queue: it may not start yet (BeginTime); the submit limit of 2 jobs is reached" in text
    )
    gated.hpcflow("cancel")
    gated.finish(head, expect=1)
    assert "jobs:" not in gated.hpcflow("status").stdout


def test_watching_in_a_pipe_ends_with_the_run(gated):
    head = gated.start_submit("gated")
    status_showing(gated, "running")
    watcher = gated.start("hpcflow", "status", "--watch")
    assert ": running" in watcher.stdout.readline()
    gated.write("go", "")
    gated.finish(head)
    text = gated.finish(watcher).stdout
    assert text.endswith("4/4 done\n")
    assert "\x1b" not in text


@pytest.mark.parametrize("command", ["submit", "watch"])
def test_a_terminal_is_redrawn_in_place(gated, terminal, command):
    if command == "submit":
        terminal.run(gated, "hpcflow submit gated -j 1")
    else:
        gated.start_submit("gated", "-j", "1")
        status_showing(gated, "running")
        terminal.run(gated, "hpcflow status --watch")
    terminal.showing("stage0.Work", "1 running, 2 queued", "waits for stage0.Work")
    gated.write("go", "")
    text = terminal.showing("exit=0")
    assert "queued" not in text
    assert text.count("4/4 done") == 1


@pytest.mark.parametrize(("setting", "coloured"), [("NO_COLOR=", True), ("NO_COLOR=1", False)])
def test_colour_can_be_turned_off(failed, terminal, setting, coloured):
    terminal.run(failed, f"export {setting}; hpcflow status; hpcflow ls Work3; hpcflow view Work3")
    terminal.showing("exit=0")
    assert ("\x1b[" in terminal.text(colours=True)) == coloured


def test_a_large_run_is_told_from_its_summary_until_that_is_out_of_date(many, user):
    shutil.copytree(many.instance, user.instance)
    quick = user.hpcflow("status").stdout
    assert re.search(r"main\.child\* \(Child\) +━+ +10,000/10,000", quick)
    assert quick == user.hpcflow("status", "--all").stdout
    path = user.instance / ".hpcflow" / "summary.json"
    summary = json.loads(path.read_text())
    path.write_text(json.dumps({**summary, "ending": "cancelled"}))
    assert user.status()["state"] == "cancelled"
    path.write_text(json.dumps({**summary, "ending": "cancelled", "epoch": 0}))
    assert user.status() == {"state": "done", "tasks": {"done": 10_001}}


def test_every_view_reads_a_copy_and_changes_nothing(failed, user):
    copy = shutil.copytree(failed.instance, user.folder / "a copy é")

    def contents():
        return {path: path.stat().st_mtime_ns for path in [copy, *copy.rglob("*")]}

    before = contents()
    assert "no convergence" in user.hpcflow("status", copy).stdout
    assert "no convergence" in user.hpcflow("ls", copy).stdout
    assert "'a copy é/stages/stage0/Work3'" in user.hpcflow("view", "Work3", "--instance", copy).stdout
    assert "attempt 2" in user.hpcflow("logs", "Work3").stdout
    user.hpcflow("report", copy)
    user.hpcflow("graph", copy, "-o", "graph.dot")
    assert contents() == before
