"""The engine's contract, on every backend."""

import json
import os
import pty
import re
import signal
import stat

import pytest

from packages import alive, gate, held_tasks, package, shell
from support import REPOSITORY, User, wait_until


def test_replicas_run_once_each_and_feed_their_consumers(anywhere):
    flow = package(
        anywhere,
        shell("Make", "echo $((%(replica)s * 2)); echo ran >> $INSTANCE_DIR/ledger", replicate=40),
        {**shell("Add", "echo $((Make:output + 1))"), "references": ["Make:output"]},
        {**shell("All", "echo Add:output", aggregate=True), "references": ["Add:output"]},
    )
    anywhere.submit(flow)
    assert anywhere.read("stages/stage0/All/out.stdout").split() == [str(2 * i + 1) for i in range(40)]
    assert anywhere.read("ledger").count("ran") == 40
    assert anywhere.status() == {"state": "done", "tasks": {"done": 81}}
    row = anywhere.tasks()["stage0.Make7"]
    assert (row["state"], row["attempts"], row["exit_code"]) == ("done", 1, 0)
    if "slurm" in anywhere.options:
        assert re.fullmatch(r"\d+_\d+", row["job"])


def test_a_folder_with_an_awkward_name_works(anywhere):
    anywhere.folder /= "my run 100%j é"
    anywhere.instance = anywhere.folder / "it's $(here).instance"
    flow = package(
        anywhere,
        shell("A", "echo hello > f"),
        {"name": "B", "command": {"executable": "cat", "arguments": "A/f:ref"}, "references": ["A/f:ref"]},
    )
    anywhere.submit(flow)
    assert anywhere.read("stages/stage0/B/out.stdout") == "hello\n"


def test_a_failure_is_named_with_its_code_stderr_and_folder(anywhere):
    flow = package(
        anywhere, shell("Bad", "echo no convergence >&2; exit 3"), shell("Next", "true", after="Bad")
    )
    printed = anywhere.submit(flow, expect=1).stderr
    for part in ("stage0.Bad", "exit code 3", "no convergence", "stages/stage0/Bad"):
        assert part in printed
    assert {name: row["state"] for name, row in anywhere.tasks().items()} == {
        "stage0.Bad": "failed",
        "stage0.Next": "cancelled",
    }


def test_slots_cap_the_tasks_that_run_at_once(anywhere):
    line = "echo + >> $INSTANCE_DIR/ledger; sleep 0.2; echo - >> $INSTANCE_DIR/ledger"
    anywhere.submit(package(anywhere, shell("T", line, replicate=9)), "-j", 3)
    marks = anywhere.read("ledger").split()
    assert max(marks[:n].count("+") - marks[:n].count("-") for n in range(len(marks))) <= 3


def test_a_long_task_does_not_hold_up_those_behind_it(user):
    """The long one waits for all the others, so it would never end if it kept any of them."""
    wait = 'until [ "$(wc -l < $INSTANCE_DIR/ledger)" = 299 ]; do sleep 0.1; done'
    line = f"if [ %(replica)s = 100 ]; then {wait}; else echo ran >> $INSTANCE_DIR/ledger; fi"
    user.submit(package(user, shell("T", line, replicate=300)), "-j", 2)
    assert user.status()["tasks"] == {"done": 300}


def test_ctrl_c_cancels_the_jobs_and_leaves_no_process(anywhere, request):
    head = anywhere.start_submit(package(anywhere, gate("Slow", replicate=2)), "-j", 2)
    pids = held_tasks(anywhere, 2)
    head.send_signal(signal.SIGINT)
    anywhere.finish(head, expect=1)
    assert not any(map(alive, pids))
    assert anywhere.status() == {"state": "cancelled", "tasks": {"cancelled": 2}}
    if "slurm" in anywhere.options:
        assert request.getfixturevalue("slurm").queue() == {}


@pytest.mark.parametrize("head_lives", [True, False])
def test_cancel_ends_a_run_with_or_without_a_head(anywhere, head_lives):
    head = anywhere.start_submit(package(anywhere, gate("Slow")))
    [pid] = held_tasks(anywhere, 1)
    if not head_lives:
        head.kill()
        head.wait()
    anywhere.hpcflow("cancel", anywhere.instance)
    assert not alive(pid)
    assert anywhere.status()["state"] == "cancelled"
    anywhere.finish(head, expect=1 if head_lives else -9)


def test_a_closed_terminal_does_not_end_the_run(user):
    terminal, line = pty.openpty()
    user.env["TERM"] = "xterm"
    head = user.start_submit(package(user, gate("Slow")), stdout=line, stderr=line)
    os.close(line)
    held_tasks(user, 1)
    wait_until(lambda: b"running" in os.read(terminal, 4096))
    os.close(terminal)
    head.send_signal(signal.SIGHUP)
    (user.instance / "open").touch()
    assert head.wait(60) == 0


def test_what_a_task_leaves_running_dies_with_it(user):
    user.submit(package(user, shell("Leaky", "sleep 600 & echo $!")))
    wait_until(lambda: not alive(int(user.read("stages/stage0/Leaky/out.stdout"))))


def test_other_users_can_neither_plant_work_nor_read_secrets(anywhere):
    anywhere.env["API_TOKEN"] = "hunter2-secret"
    flow = package(anywhere, shell("A", 'test -n "$API_TOKEN" && touch made', replicate=2))
    anywhere.write("flow/bin/tool", "#!/bin/sh\n").chmod(0o777)
    anywhere.finish(anywhere.start_submit(flow, umask=0))
    private = anywhere.instance / ".hpcflow"
    assert stat.S_IMODE(private.stat().st_mode) == 0o700
    for path in [anywhere.instance, *anywhere.instance.rglob("*")]:
        assert path.is_symlink() or not path.stat().st_mode & 0o022, path
        assert private in path.parents or not path.is_file() or b"hunter2" not in path.read_bytes(), path


def test_an_instance_that_others_can_write_to_is_not_resumed(user):
    user.submit(package(user, shell("Bad", "false")), expect=1)
    (user.instance / ".hpcflow").chmod(0o777)
    assert "other users can write" in user.hpcflow("resume", expect=2).stderr


def test_an_existing_instance_is_left_alone(user):
    user.write("run.instance/precious", "data")
    assert "already exists" in user.submit(package(user, shell("A", "true")), expect=2).stderr
    assert [path.name for path in user.instance.iterdir()] == ["precious"]


def test_the_default_instance_is_named_for_the_workflow_and_found_again(tmp_path):
    user = User(tmp_path)
    user.hpcflow("submit", package(user, shell("Bad", "false")), expect=1)
    user.hpcflow("submit", package(user, shell("Good", "true")))
    assert len(list(tmp_path.glob("flow-????-??-??T??????.??????.instance"))) == 2
    assert json.loads(user.hpcflow("status", "--json").stdout)["state"] == "done"


def test_detach_returns_at_once_and_wait_gives_the_result(anywhere):
    assert anywhere.submit(package(anywhere, gate("Slow")), "--detach").stdout.strip() == str(
        anywhere.instance
    )
    assert anywhere.status()["state"] == "running"
    waiting = anywhere.start("hpcflow", "wait")
    (anywhere.instance / "open").touch()
    assert "1/1 done" in anywhere.finish(waiting).stderr


def test_wait_shows_what_a_detached_root_step_printed(user):
    user.submit(REPOSITORY / "examples" / "square.py", "--set", "num=3", "--detach")
    assert "Result is 81." in user.hpcflow("wait").stdout
