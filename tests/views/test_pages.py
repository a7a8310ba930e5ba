"""The graph and the report."""

import re

import pytest

from cluster import graphviz
from support import REPOSITORY, wait_until

COLLATZ = REPOSITORY / "examples" / "collatz" / "workflow.py"


@pytest.fixture(autouse=True)
def _can_draw():
    graphviz()


def drawn(user, *args):
    """The arrows as "source -> target" (data) or "source => target" (control), and each box's figures."""
    graph = graphviz().AGraph(string=user.hpcflow("graph", *args, "-o", "-").stdout)

    def label(node):
        return re.search(r"<td>(?:<b>)?(.*?)<", graph.get_node(node).attr["label"])[1]

    def boxes(outer):
        for box in outer.subgraphs():
            yield box.graph_attr["label"].strip("<>"), {label(node) for node in box.nodes()}
            yield from boxes(box)

    arrows = set()
    for edge in graph.edges():
        source, target = map(label, reversed(edge) if edge.attr["dir"] == "back" else edge)
        arrows.add(f"{source} {'=>' if edge.attr['class'] == 'control' else '->'} {target}")
    return arrows, dict(boxes(graph))


def test_replicas_are_one_figure_before_and_after_a_run(sums):
    arrows = {
        "stage0.GenerateInput -> stage1.ExtractRow",
        "stage1.ExtractRow -> stage1.PartialSum",
        "stage1.PartialSum -> stage2.Sum",
    }
    assert drawn(sums) == (arrows, {})
    assert drawn(sums, REPOSITORY / "examples" / "sum-numbers", "--set", "numberOfPoints=1000000") == (
        arrows,
        {},
    )


def test_a_class_has_every_arrow_and_a_box_for_each_branch(user):
    arrows, boxes = drawn(user, COLLATZ)
    assert arrows == {
        *(f"number -> {task}" for task in ("number", "sequence", "parity", "halved", "tripled")),
        *(f"{arm} {kind} following" for arm in ("halved", "tripled") for kind in ("->", "=>")),
        *(f"following -> {task}" for task in ("number", "sequence", "arrived")),
        *("parity => halved", "parity => tripled", "sequence -> sequence", "sequence -> result"),
        *("arrived => result", "arrived => (entry again)"),
    }
    assert boxes["branch odd"] == {"tripled"}
    assert boxes["iteration: Iteration"] == {"number", "parity", "halved", "tripled", "following"}
    assert boxes["loop entry"] == boxes["iteration: Iteration"] | {"sequence", "arrived", "(entry again)"}


def test_a_run_folds_the_visits_of_a_loop(collatz):
    arrows, boxes = drawn(collatz, "run.instance")
    assert {
        "arrived-* => parity",
        "following -> parity",
        "halved -> following",
        "arrived-* => result",
    } < arrows
    assert boxes["loop entry"] == {"parity", "halved", "tripled", "following", "sequence-*", "arrived-*"}
    assert boxes["branch even"] == {"halved"}


def test_generators_and_a_workflow_that_contains_itself(user):
    user.write(
        "workflow.py",
        """
        import hpcflow.branching as tb

        @tb.workflow
        class Count:
            n = tb.var()

            @tb._if(true="deeper")
            @tb.define
            def more(self):
                return self.n

            @tb.branch("deeper")
            @tb.subworkflow
            def inner(self):
                return Count(n=0)

        @tb.dynamical_workflow_generator_task
        def counts():
            for name in ("tin", "gold"):
                yield name, Count(n=1)

        @tb.workflow
        class Main:
            @tb.dynamical_workflow_generator({"all": "*/more"})
            def each(self):
                return tb.node(counts)

            @tb.subworkflow
            def alone(self):
                return Count(n=self.each.all)

        def workflow(runner):
            runner.run_workflow(Main())
        """,
    )
    arrows, _ = drawn(user, "workflow.py")
    assert arrows == {"init => *", "* -> all", "all -> n", "n -> more", "more => inner", "more => (end)"}
    user.submit("workflow.py")
    arrows, boxes = drawn(user)
    assert arrows == {"init => more", "init => all", "more => more", "more -> all", "all -> more"}
    assert boxes["each"] == {"init", "all", "more"}
    assert boxes["all that it yields"] == {"more"}


def test_a_dowhile_is_a_box(user):
    user.write("loop/bin/below.sh", "#!/bin/sh\n[ $1 -lt 8 ] && echo true || echo false\n")
    user.write(
        "loop/conf/body.yaml",
        """
        type: DoWhile
        inputBindings: {number: {type: output}}
        loopBindings: {number: "Double:output"}
        condition: Check:output
        components:
        - name: Double
          command: {executable: expr, arguments: "number:output + number:output"}
          references: ["number:output"]
        - name: Check
          command: {executable: bin/below.sh, arguments: "Double:output"}
          references: ["Double:output"]
        """,
    )
    user.write(
        "loop/conf/flowir_package.yaml",
        """
        components:
        - {name: Seed, command: {executable: echo, arguments: "1"}}
        - {name: doubling, $import: body.yaml, bindings: {number: "Seed:output"}}
        - {name: Last, command: {executable: echo, arguments: "Double:output"}, references: ["Double:output"]}
        """,
    )
    before = drawn(user, "loop")
    assert {arrow.replace("stage0.", "") for arrow in before[0]} == {
        *(f"Double -> {task}" for task in ("Double", "Check", "Last")),
        *("Seed -> Double", "Check => Double"),
    }
    assert before[1] == {"loop stage0.doubling": {"stage0.Double", "stage0.Check"}}
    user.submit("loop")
    assert drawn(user) == before
    assert list(user.tasks())[-2:] == ["stage0.2#Check", "stage0.Last"]


def test_steps_are_joined_by_their_promises(user):
    user.submit(REPOSITORY / "examples" / "square.py", "--set", "num=3")
    assert drawn(user)[0] == {"main => main.Square1", "main.Square1 -> main.Square2"}


@pytest.mark.parametrize("form", ["html", "svg"])
def test_the_graph_opens_in_a_browser(user, visit, form):
    assert user.hpcflow("graph", COLLATZ, "-o", f"graph.{form}").stderr == ""
    page = visit(user.folder / f"graph.{form}")
    assert page.locator("g.node").count() == 10
    assert page.locator("g.edge.control path[stroke-dasharray]").count() == 6
    assert page.locator("g.edge.data path[stroke-dasharray]").count() == 0


def report_of(user, visit):
    return visit(user.folder / user.hpcflow("report").stdout.strip())


def test_the_report_of_a_finished_run(sums, visit):
    page = report_of(sums, visit)
    assert page.title() == "sum-numbers: done"
    assert "TotalSum = 31" in page.inner_text("#results")
    assert page.locator("#graph g.node").count() == 5
    assert page.locator("#timeline rect", has_text=re.compile(r"^stage.*: done")).count() == 9
    assert page.locator(".tile h3").all_inner_texts()[-3:] == ["Allocated", "Used", "Idle"]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_report_of_a_failed_run(failed, visit):
    page = report_of(failed, visit)
    assert page.locator("#failures .count").all_inner_texts() == ["30 tasks", "2 tasks"]
    assert page.locator("#failures pre").all_inner_texts()[1] == "<img src=x> is not a basis set"
    cells = page.locator("#groups tbody tr").first.locator("td").all_inner_texts()
    assert cells[:3] == ["stage0.Work", "8/40 done, 32 failed", "1G"]
    assert cells[-1] == "memory: 100M, time: 1m"


def test_names_and_errors_stay_text(odd_names, visit):
    page = report_of(odd_names, visit)
    assert page.locator("script, img, #graph b").count() == 0
    assert "<script>document.title = 'changed'</script>" in page.inner_text("#failures")
    labels = page.locator("#graph text").all_text_contents()
    assert set(odd_names.tasks()) <= {label.replace("\xa0", " ") for label in labels}


def test_the_report_counts_queue_wait_and_cores_on_slurm(user, slurm, visit):
    user.env.update(slurm.env)
    user.write(
        "sleep.yaml",
        """
        components:
        - name: Sleep
          command: {executable: sleep, arguments: "2"}
          resourceRequest: {numberThreads: 2}
          workflowAttributes: {replicate: 2}
        """,
    )
    user.submit("sleep.yaml", "--backend", "slurm")
    page = report_of(user, visit)
    for row in user.tasks().values():
        assert (
            page.locator("#timeline rect", has_text=f"Job {row['job']} on {row['host']} waited").count() == 1
        )
    allocated, used = map(float, page.locator(".tile b").all_inner_texts()[3:5])
    assert allocated >= used >= 0.0022  # two tasks of two cores for two seconds


def test_a_task_that_ran_out_of_time_is_told_to_ask_for_more(user, visit):
    user.write(
        "slow.py",
        """
        import time
        from hpcflow import Automation, Resources, Step

        class Slow(Step):
            resources = Resources(time=0.1)

            def execute(self):
                time.sleep(600)

        class Main(Step):
            def execute(self):
                Slow("slow")

        if __name__ == "__main__":
            Automation(Main).run()
        """,
    )
    user.submit("slow.py", expect=1)
    assert user.hpcflow("view", "slow").stdout.count("  out of time") == user.tasks()["main.slow"]["attempts"]
    cells = report_of(user, visit).locator("#groups tbody tr").last.locator("td").all_inner_texts()
    assert (cells[0], cells[4], cells[-1]) == ("main.slow", "0.1s", "time: 1m")


def test_the_report_of_a_run_that_is_under_way(gated, visit):
    gated.start_submit("gated", "-j", "1")
    wait_until(lambda: "1 running" in gated.hpcflow("status", expect=None).stdout)
    page = report_of(gated, visit)
    assert page.title() == "gated: running"
    assert page.locator("#timeline rect", has_text=": running").count() == 1


def test_many_tasks_share_the_timelines_marks(many, visit):
    page = report_of(many, visit)
    assert page.locator("#timeline path").count() >= 1
    assert "10,000 done" in page.locator("#graph text").all_text_contents()
    assert len(page.content()) < 200_000
