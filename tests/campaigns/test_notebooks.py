"""`hpcflow.submit` and `hpcflow.open`, in a real kernel and in plain programs."""

import shutil

import pytest

from campaigns.kernel import CellFailed
from support import REPOSITORY, wait_until

STEPS = """
    import dataclasses, os, time
    import hpcflow, numpy
    from hpcflow import *

    @dataclasses.dataclass
    class Point:
        x: float
        def scale(self): return FACTOR

    SCALE, FACTOR = 2, 1

    def note(text):
        with open("ledger", "a") as file:
            print(text, file=file)

    class Scale(Step):
        point = Input(Point)
        scaled = Output(Point)
        def execute(self):
            note(self.name_)
            self.scaled = Point(SCALE / self.point.x)

    class Sum(Step):
        xs = Input(numpy.ndarray)
        total = Output(float)
        def execute(self):
            from helper import add
            note("sum")
            self.total = add(self.xs)

    class Main(Step):
        xs = Input(numpy.ndarray)
        label = Input(str, default="")
        points = Output(list)
        total = Output(float)
        def execute(self):
            print("started", self.label, os.environ.get("MPLBACKEND"))
            self.points = [Scale(f"s{x}", point=Point(int(x))).scaled for x in self.xs]
            self.total = Sum(xs=self.xs).total
"""


@pytest.fixture
def notebook(user, start_kernel):
    user.write("helper.py", "def add(xs): return float(sum(xs))")
    kernel = start_kernel()
    kernel.run(STEPS)
    return kernel


def ran(user):
    """The steps that ran since the last call."""
    names = (user.folder / "ledger").read_text().split()
    user.write("ledger", "")
    return sorted(names)


def test_a_run_from_cells_can_be_updated_from_anywhere(anywhere, notebook, start_kernel):
    user = anywhere
    notebook.run(
        f"run = hpcflow.submit(Main, xs=numpy.array([1, 2]), label='3', backend={user.options[1]!r})"
    )
    notebook.run("assert run.results() == {'points': [Point(2), Point(1)], 'total': 3}")
    notebook.run("FACTOR = 3; assert Point(1).scale() == 3")
    assert "started 3 None" in notebook.run("run.wait()")
    assert notebook.value("run.status()") == {"state": "done", "tasks": {"done": 4}}
    assert ran(user) == ["s1", "s2", "sum"]

    user.write("helper.py", "def add(xs): return -float(sum(xs))")
    done = user.hpcflow("resume", "--update", "--set", "label=typed")
    assert "started typed" in done.stdout
    assert "run.update(Main)" in done.stderr
    assert ran(user) == ["sum"]

    notebook.stop(now=True)
    later = start_kernel()
    assert later.value("__import__('hpcflow').open().results()['points'][0].x") == 2
    later.run(STEPS.replace("= 2, 1", "= 4, 1"))
    assert "started again" in later.run("run = hpcflow.open().update(Main, label='again'); run.wait()")
    assert ran(user) == ["s1", "s2"]
    later.run("run.update(xs=numpy.array([1, 4]))")
    later.run("assert run.results() == {'points': [Point(4), Point(1)], 'total': -5}")
    assert ran(user) == ["s4", "sum"]


def test_mistakes_and_failures(user, notebook):
    user.write("broken.py", "import hpcflow\n1 / 0\n")
    notebook.run("xs = numpy.ones(1)")
    for call, message in {
        "submit(Main)": "the input 'xs' is missing.\n  Give xs=VALUE",
        "submit(Main, xs=xs, lable='a')": "Did you mean 'label'?",
        "submit(Main, xs=xs, label=3)": "must be str, but got int 3",
        "submit(Main, xs=__import__('threading').Lock())": "the input 'xs' cannot be sent",
        "submit(Main, xs=xs, site='lumo')": "Did you mean 'lumi'?",
        "submit(Main, xs=xs, slots=0)": "slots: must be at least 1",
        "submit(Main, xs=xs, retries='3')": "`retries`",
        "submit(Main, xs=xs, instance='helper.py')": "helper.py already exists",
        "submit(type('Own', (Main,), {'site': Input(str)}), site='a')": "both an input",
        "submit(Main, xs)": "must be a dict",
        "submit(print)": "is not a workflow",
        "submit('helpr.py')": "Did you mean 'helper.py'?",
        "submit('broken.py')": "ZeroDivisionError",
        "open()": "there is no instance",
        "open('.')": "is not an instance",
    }.items():
        with pytest.raises(CellFailed, match=r"^InputError") as failure:
            notebook.run(f"hpcflow.{call}")
        assert message in str(failure.value)
    assert not list(user.folder.glob("*.instance"))

    notebook.run("run = hpcflow.submit(Main, xs=numpy.array([0, 1]))")
    with pytest.raises(CellFailed, match=r"(?s)^RunFailed: main.s0 failed.*Point\(SCALE / self.point.x\)"):
        notebook.run("run.results()")
    assert notebook.value("run.wait()") == "failed"
    assert notebook.value("list(run.outputs('s*'))") == ["main.s1"]
    assert notebook.value("run.outputs('main')['main']") == {"total": 1}


def test_a_run_outlives_a_killed_kernel_and_can_be_cancelled(user, start_kernel):
    kernel = start_kernel()
    kernel.run("""
        import os, time, hpcflow

        class Main(hpcflow.Step):
            def execute(self):
                open("started", "w").close()
                while not os.path.exists("go"):
                    time.sleep(0.02)

        hpcflow.submit(Main, instance="run.instance")
    """)
    wait_until((user.folder / "started").exists)
    kernel.stop(now=True)

    kernel = start_kernel()
    assert "Main on fork: running" in kernel.run("import hpcflow; run = hpcflow.open('run.instance'); run")
    with pytest.raises(CellFailed, match="TimeoutError"):
        kernel.run("run.results(timeout=0.1)")
    with pytest.raises(CellFailed, match="InputError: this run already has a head"):
        kernel.run("run.resume()")
    kernel.run("run.cancel()")
    assert user.status()["state"] == "cancelled"
    user.write("go", "")
    assert kernel.value("run.resume().results()") == {}


def test_files_and_packages_leave_the_caller_as_it_was(user):
    for example in ("sum-numbers", "collatz"):
        shutil.copytree(REPOSITORY / "examples" / example, user.folder / example)
    user.write("project/configs/c.yaml", "fit: {degree: 1}")
    user.write("project/kinds.py", "class Kind: origin = 'project'")
    user.write("kinds.py", "class Kind: origin = 'caller'")
    user.write(
        "project/fit.py",
        """
        from hpcflow import *
        import kinds

        class Fit:
            def __init__(self, *fields): self.fields = fields

        class Main(Step):
            points = Input(set)
            site = Input(File)
            fit = Output(Fit)
            def execute(self):
                self.fit = Fit(self.points, self.site.read_text(), self.config_.fit.degree, kinds.Kind())

        Automation(Main).run()
        """,
    )
    user.write("site.txt", "here")
    user.write(
        "driver.py",
        """
        import os, sys, hpcflow, kinds

        before = sys.modules["__main__"], sys.modules["kinds"], list(sys.path), os.getcwd()
        run = hpcflow.submit("project/fit.py", {"site": "site.txt", "fit.degree": 3}, points={1, 2})
        *fields, kind = run.results()["fit"].fields
        assert fields == [{1, 2}, "here", 3] and kind.origin == "project"
        os.chdir("/")
        assert run.update({"fit.degree": 4}).results()["fit"].fields[:3] == ({1, 2}, "here", 4)
        os.chdir(before[-1])
        assert before == (sys.modules["__main__"], sys.modules["kinds"], sys.path, os.getcwd())

        run = hpcflow.submit("sum-numbers", my_random_seed=42, slots=1, detach=False)
        assert run.status()["state"] == "done"
        assert run.results()["TotalSum"].read_text().strip() == "31"
        assert all(folder.is_dir() for folder in run.outputs("stage1").values())

        run = hpcflow.submit("collatz/workflow.py", number=8)
        print(run.results(), run.outputs())
        """,
    )
    assert "[8, 4, 2, 1]" in user.run("python", "driver.py").stdout


def test_a_step_from_a_module_elsewhere(user):
    user.write("library/units.py", "FACTOR = 3")
    user.write("project/configs/c.yaml", "n: 5")
    module = user.write(
        "project/flows.py",
        """
        import units
        from hpcflow import *

        class Triple(Step):
            y = Output(int)
            def execute(self):
                self.y = units.FACTOR * self.config_.n

        class Main(Step):
            y = Output(int)
            def execute(self):
                self.y = Triple().y
        """,
    )
    launch = "import sys; sys.path += ['project', 'library']; import flows, hpcflow; "
    assert "15" in user.run("python", "-c", launch + "print(hpcflow.submit(flows.Main).results())").stdout
    module.write_text(module.read_text().replace("FACTOR *", "FACTOR +"))
    assert "warning" not in user.hpcflow("resume", "--update").stderr
    assert "{'y': 8}" in user.run("python", "-c", "import hpcflow; print(hpcflow.open().results())").stdout


def test_a_workflow_that_submits_itself_is_refused(user):
    user.write("flows.py", "import hpcflow\nclass Main(hpcflow.Step): pass\nhpcflow.submit(Main)\n")
    assert 'under `if __name__ == "__main__":`' in user.run("python", "-c", "import flows", expect=1).stderr
    assert not list(user.folder.glob("*.instance"))


def test_a_run_whose_head_is_a_job(user, slurm):
    user.env.update(slurm.env)
    user.write("site.yaml", "backend: slurm\nhead: {job: true}")
    driver = """
        import hpcflow

        class Main(hpcflow.Step):
            answer = hpcflow.Output(int)
            def execute(self):
                self.answer = 42

        print(hpcflow.submit(Main, site="site.yaml").results())
    """
    done = user.run("python", user.write("driver.py", driver))
    assert "The head is queued as job" in done.stderr
    assert done.stdout == "{'answer': 42}\n"


def test_a_workflows_threads_and_arguments_do_not_disturb_submit(user):
    user.write(
        "flow.py",
        """
        import argparse, os, threading, time
        from hpcflow import Step

        if "HPCFLOW_RUN" not in os.environ:  # while it is loaded, before any head starts
            argparse.ArgumentParser().parse_args()
            threading.Thread(target=time.sleep, args=[1000]).start()
            print("printed on import", end="")

        class Main(Step):
            pass
        """,
    )
    driver = """
        import hpcflow

        try:
            hpcflow.submit("flow.py", instance="driver.py")
        except hpcflow.InputError:
            print(hpcflow.submit("flow.py", detach=False).instance)
    """
    printed = user.run("python", user.write("driver.py", driver)).stdout
    assert printed.splitlines()[-1:] == [str(path) for path in user.folder.glob("*.instance")]
    assert "printed on import" not in printed


def test_a_workflow_that_kills_its_loader_is_reported(user):
    user.write("flow.py", "import os; os._exit(7)")
    failed = user.run("python", "-c", "import hpcflow; hpcflow.submit('flow.py')", expect=1)
    assert "hpcflow's own process ended with exit code 7." in failed.stderr
