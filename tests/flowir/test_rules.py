"""Failures, shutdowns, restarts and hooks."""

import json

import pytest


def component(name, line, references=(), stage=0, **attributes):
    return {
        "name": name,
        "stage": stage,
        "command": {"executable": "sh", "arguments": f"-c '{line}'", "expandArguments": "none"},
        "references": list(references),
        "workflowAttributes": attributes,
    }


def workflow(*components, **sections):
    return json.dumps({**sections, "components": components})


def runs(author, name):
    return len(author.user.read(f"stages/stage0/{name}/runs").split())


COUNT = "echo x >> runs; "


def test_a_failure_stops_the_run_and_is_explained(author):
    author.write(workflow(component("Slow", "sleep 100"), component("Bad", "echo no luck >&2; exit 3")))
    stderr = author.submit("-j", "2", expect=1).stderr
    assert all(text in stderr for text in ("stage0.Bad", "3", "no luck", "stages/stage0/Bad"))
    assert author.states() == {"stage0.Slow": "cancelled", "stage0.Bad": "failed"}
    status = author.user.read("output/status.txt")
    assert "exit-status=Failed\n" in status
    assert "error-description=stage0.Bad failed\n" in status


def test_keep_going_finishes_what_does_not_depend_on_the_failure(author):
    first = component("A", "test %(replica)s != 0", replicate=2)
    author.write(workflow(first, component("B", "echo A:ref", ["A:ref"]))).submit("--keep-going", expect=1)
    assert list(author.states().values()) == ["failed", "done", "cancelled", "done"]


def test_continue_on_error_stops_only_its_stage(author):
    author.write(
        workflow(
            component("Bad", "exit 1"),
            component("Slow", "sleep 100"),
            component("Child", "echo stage0.Bad:ref", ["stage0.Bad:ref"], stage=1),
            component("Other", "true", stage=1),
            variables={"default": {"stages": {0: {"continue-on-error": 1}}}},
        )
    ).submit("-j", "3")
    assert list(author.states().values()) == ["failed", "cancelled", "cancelled", "done"]


def test_signals_give_their_exit_reasons(author):
    cases = {"KILL": "Killed", "TERM": "Cancelled", "SEGV": "UnknownIssue"}
    pruned = [component(name, f"kill -{name} $$", shutdownOn=[reason]) for name, reason in cases.items()]
    author.write(workflow(*pruned, component("Fine", "true"))).submit()
    assert list(author.states().values()) == ["skipped"] * 3 + ["done"]


def test_a_run_whose_last_components_all_shut_down_fails(author):
    author.write(workflow(component("A", "exit 1", shutdownOn=["KnownIssue"])))
    assert "has no result" in author.submit(expect=1).stderr


def test_a_last_stage_that_only_feeds_earlier_ones_gives_no_result(author):
    author.write(workflow(component("A", "true", ["stage1.B:link"]), component("B", "true", stage=1)))
    assert "last stage has a consumer" in author.submit(expect=1).stderr
    assert set(author.states().values()) == {"done"}


def test_without_a_hook_only_exhaustion_restarts(author):
    timed = component("Timed", COUNT + "sleep 100", maxRestarts=0, shutdownOn=["ResourceExhausted"])
    author.write(
        workflow(
            component("Cpu", COUNT + "echo oh >&2; kill -XCPU $$", shutdownOn=["ResourceExhausted"]),
            component("Known", COUNT + "exit 1", restartHookOn=["KnownIssue"], shutdownOn=["KnownIssue"]),
            timed | {"resourceManager": {"config": {"walltime": 0.02}}},
            component("Fine", "true"),
        )
    ).submit()
    assert [runs(author, name) for name in ("Cpu", "Known")] == [4, 1]
    assert author.states()["stage0.Timed"] == "skipped"
    assert author.user.read("stages/stage0/Cpu/out.stderr3") == "oh\n"


def test_what_hooks_answer(author):
    answers = {
        "Possible": ('return codes.restartContexts["RestartContextRestartPossible"]', 3),
        "Refused": ('return codes.restartContexts["RestartContextRestartNotPossible"]', 1),
        "No": ("return False", 1),
        "Unrecognised": ("return None", 3),
        "Unreadable": ("open('/no/such/file')", 3),
        "Raises": ("return 1 / 0", 1),
        "Dies": ("os.kill(os.getpid(), 9)", 1),
    }
    rules = {"restartHookOn": ["Success"], "maxRestarts": "%(most)s"}
    files = {
        f"hooks/{name}.py": "import os\nimport experiment.model.codes as codes\nfrom . import shared\n"
        "def Restart(exitReason, log, **rest):\n"
        f"    assert exitReason == codes.exitReasons['Success']\n    {body}"
        for name, (body, _) in answers.items()
    }
    author.write(
        workflow(
            *(component(name, COUNT, restartHookFile=f"{name}.py") for name in answers),
            blueprint={"default": {"global": {"workflowAttributes": rules}}},
            variables={"default": {"global": {"most": 2}}},
        ),
        files | {"hooks/shared.py": ""},
    )
    stderr = author.submit().stderr
    assert {name: runs(author, name) for name in answers} == {
        name: count for name, (_, count) in answers.items()
    }
    assert "stage0.Raises was not restarted: hooks/Raises.py failed: ZeroDivisionError" in stderr
    assert "line 6" in author.user.read("stages/stage0/Raises/restart-hook.log")


def test_a_hooks_process_exits_normally_and_keeps_its_objects(author):
    hook = """
        import atexit, sys
        from hpcflow.util.errors import InputError

        class Reason:
            def __str__(self):
                return "no good"

        def Restart(workingDirectory, **_):
            atexit.register(print, "at exit, with", len(sys.argv[1:]), "arguments")
            if workingDirectory.endswith("Exits"):
                sys.exit(3)
            raise InputError(Reason())
    """
    components = [component(name, "true", restartHookOn=["Success"]) for name in ("Exits", "Raises")]
    stderr = author.write(workflow(*components), {"hooks/restart.py": hook}).submit().stderr
    assert "stage0.Exits was not restarted: hooks/restart.py failed: its process ended with 3" in stderr
    assert "stage0.Raises was not restarted: hooks/restart.py failed: no good" in stderr
    assert author.user.read("stages/stage0/Raises/restart-hook.log") == "at exit, with 0 arguments\n"


def test_a_hook_that_hangs_is_ended(author):
    author.user.env["HPCFLOW_HOOK_TIMEOUT"] = "0.5s"
    hook = "import time\ndef Restart(**_):\n    time.sleep(1000)"
    author.write(workflow(component("A", "true", restartHookOn=["Success"])), {"hooks/restart.py": hook})
    assert "did not return within 0.5s" in author.submit().stderr


def test_the_status_hook_ends_a_stage(author):
    hook = "import os\ndef IsStageComplete(index, folder):\n    return os.path.exists(folder + '/A/enough')"
    author.write(workflow(component("A", "touch enough; sleep 100")), {"hooks/status.py": hook}).submit()
    assert author.states() == {"stage0.A": "cancelled"}


@pytest.mark.parametrize("method", ["ref", "output", "copy"])
def test_a_file_that_the_producer_did_not_write_fails_its_consumer(author, method):
    reference = f"A/result:{method}"
    consumer = component("B", "echo" if method == "copy" else f"echo {reference}", [reference])
    author.write(workflow(component("A", "true"), consumer))
    assert "it refers to result of stage0.A" in author.submit(expect=1).stderr
