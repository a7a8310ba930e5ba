"""Whole runs, as a user makes them."""

import signal

from support import REPOSITORY, wait_until


def states(user):
    return {name: row["state"] for name, row in user.tasks().items()}


def outputs(user):
    return {name: row["output"] for name, row in user.tasks().items() if row["state"] == "done"}


def test_the_collatz_example(anywhere):
    printed = anywhere.submit(REPOSITORY / "examples/collatz/workflow.py", "--set", "number=27").stdout
    assert printed.startswith("result = [27, 82, 41, ")
    found = outputs(anywhere)
    assert len(found) == 556
    assert found["iteration-111/following"] == 1


def test_files_arrays_and_local_functions_reach_other_tasks(anywhere, project):
    workflow = project("""
        import os
        from pathlib import Path

        import numpy as np

        def write(text):
            Path("note.txt").write_text(text)
            os.environ["LEFT_BEHIND"] = "1"
            return {"note": Path("note.txt"), "grid": np.arange(1_000_000)}

        def read(note, grid):
            return note.read_text(), int(grid.sum()), os.getcwd(), os.environ.get("LEFT_BEHIND")

        @tb.dynamical_workflow_generator_task
        def halves(grid):
            for at, half in enumerate(np.split(grid, 2)):
                first = tb.node(lambda half: int(half[0]), half=half)
                yield at, first.with_resources(tb.Resources(time="5m"))

        @tb.workflow
        class Main:
            @tb.task(resources=tb.Resources(memory="200M"))
            def writer(self):
                return tb.node(write, text="hello")

            @tb.task
            def reader(self):
                return tb.node(read, note=self.writer["note"], grid=self.writer["grid"][:4])

            @tb.dynamical_workflow_generator({"starts": "*"})
            def each(self):
                return tb.node(halves, grid=self.writer["grid"])
    """)
    anywhere.submit(workflow)
    found = outputs(anywhere)
    assert found["reader"] == ["hello", 6, f"{anywhere.instance}/tree/reader", None]
    assert found["each/starts"] == {"0": 0, "1": 500_000}
    assert anywhere.read("tree/writer/note.txt") == "hello"


def test_tasks_fail_alone(user, project):
    workflow = project(
        """
        @tb.workflow
        class Main:
            @tb.task
            def raises(self):
                return tb.node("boom")

            @tb.task
            def exits(self):
                return tb.node("leave")

            @tb.task
            def mistyped(self):
                return tb.node("ad", a=1)

            @tb.define
            def after(self):
                return self.raises

            @tb._if({1: "entry"})
            @tb.task
            def fine(self):
                return tb.node("add", a=1)
        """,
        tasks="import os\ndef leave():\n    os._exit(3)\n",
    )
    errors = user.submit(workflow, "-j", "1", expect=1).stderr
    failed = dict.fromkeys(["raises", "exits", "mistyped", "fine (next branch)"], "failed")
    assert states(user) == {**failed, "after": "cancelled", "fine": "done"}
    assert 'raise RuntimeError("boom")' in errors
    assert "its result 2 is not among the keys" in errors
    assert "hpcflow/branching" not in errors


def test_a_wrong_class_starts_nothing(user, project):
    workflow = project("""
        @tb.workflow
        class Main:
            @tb.jump("nowhere")
            @tb.define
            def first(self):
                return 1
    """)
    errors = user.submit(workflow, expect=2).stderr
    assert "workflow.py:4: workflow Main, branch entry, task first: there is no branch 'nowhere'" in errors
    assert "Traceback" not in errors
    assert not user.instance.exists()


LOOP = """
@tb.workflow
class Loop:
    limit = tb.var()

    @tb.branch("entry", loop=True)
    @tb.task
    def count(self):
        return tb.node("step", n=self.Phi(default=0, entry=self.count))

    @tb.branch("entry", loop=True)
    @tb._if(true="entry")
    @tb.task
    def more(self):
        return tb.node("check", n=self.count, limit=self.limit)

@tb.workflow
class Main:
    limit = tb.var(default=4)

    @tb.subworkflow
    def loop(self):
        return Loop(limit=self.limit)

    @tb.task
    def report(self):
        return tb.node("show", value=self.loop.count)
"""

LEDGER = """
import time
from pathlib import Path

HERE = Path(__file__).parent

def step(n):
    with open(HERE / "ledger", "a") as file:
        file.write(f"{n} ")
    return n + 1

def check(n, limit):
    if n == 2:
        assert not (HERE / "broken").exists()
        (HERE / "reached").touch()
        while (HERE / "held").exists():
            time.sleep(0.02)
    return n < limit
"""


def ledger(user):
    return (user.folder / "ledger").read_text().split()


def test_resume_continues_from_a_failed_condition(user, project):
    broken = user.write("broken", "")
    user.submit(project(LOOP, tasks=LEDGER), expect=1)
    assert (states(user)["loop/more-002"], states(user)["report"]) == ("failed", "cancelled")
    broken.unlink()
    assert user.hpcflow("resume", user.instance).stdout == 'report = "4"\n'
    assert ledger(user) == ["0", "1", "2", "3"]


def test_a_killed_head_is_resumed_with_the_code_as_submitted(user, project):
    held = user.write("held", "")
    head = user.start_submit(project(LOOP, tasks=LEDGER))
    wait_until((user.folder / "reached").exists)
    head.send_signal(signal.SIGKILL)
    head.wait()
    head.stdout.close()  # its runners may hold the pipes, so they are not read
    head.stderr.close()
    user.write("workflow.py", "not Python")
    user.write("tasks.py", "nor this")
    held.unlink()
    assert user.hpcflow("resume", user.instance).stdout == 'report = "4"\n'
    assert ledger(user) == ["0", "1", "2", "3"]


def test_update_takes_up_an_edit_and_drops_visits_that_no_longer_happen(user, project):
    user.submit(project(LOOP, tasks=LEDGER))
    project(LOOP, tasks=LEDGER.replace("n + 1", "n + 3"))
    assert user.hpcflow("resume", user.instance, "--update").stdout == 'report = "6"\n'
    assert outputs(user) == {
        "loop/count-001": 3,
        "loop/more-001": True,
        "loop/count-002": 6,
        "loop/more-002": False,
        "report": "6",
    }


def test_update_runs_a_loop_further_without_repeating_it(user, project):
    user.submit(project(LOOP, tasks=LEDGER))
    assert user.hpcflow("resume", user.instance, "--update", "--set", "limit=6").stdout == 'report = "6"\n'
    assert ledger(user) == ["0", "1", "2", "3", "4", "5"]


def test_update_runs_only_what_a_generator_newly_yields(user, project):
    workflow = """
        @tb.dynamical_workflow_generator_task
        def sweep(size):
            for n in range(size):
                yield f"n{n}", tb.node("step", n=n)

        @tb.workflow
        class Main:
            size = tb.var(default=2)

            @tb.dynamical_workflow_generator({"all": "*"})
            def each(self):
                return tb.node(sweep, size=self.size)
    """
    user.submit(project(workflow, tasks=LEDGER))
    user.hpcflow("resume", user.instance, "--update", "--set", "size=3")
    assert outputs(user)["each/all"] == {"n0": 1, "n1": 2, "n2": 3}
    assert sorted(ledger(user)) == ["0", "1", "2"]


def test_tasks_py_may_be_in_the_launch_folder_above_the_workflow(user, project):
    workflow = user.folder / project("from helper import LIMIT\n" + LOOP, "Main(limit=LIMIT)", LEDGER)
    user.write("flows/helper.py", "LIMIT = 2")
    workflow.rename(user.folder / "flows/count.py")
    assert user.submit("flows/count.py").stdout == 'report = "2"\n'


def test_a_retry_finds_its_checkpoint(user, project):
    workflow = project("""
        def stumble():
            saved = tb.checkpoint() / "progress"
            if saved.exists():
                return saved.read_text()
            saved.write_text("halfway")
            raise OSError

        @tb.workflow
        class Main:
            @tb.task(resources=tb.Resources(retries=1))
            def work(self):
                return tb.node(stumble)
    """)
    assert user.submit(workflow).stdout == 'work = "halfway"\n'


def test_the_first_example_of_the_manual(user):
    manual = (REPOSITORY / "docs/branching.md").read_text()
    user.write("workflow.py", manual.split("```python\n")[1].split("```")[0])
    command, printed = manual.split("```console\n$ hpcflow submit ")[1].split("```")[0].split("\n", 1)
    assert user.submit(*command.split()).stdout == printed
