"""`ls`, `view` and `logs`."""

import csv
import io
import json
import re
import shutil

import pytest

from cluster import graphviz
from hpcflow.instance.layout import Layout
from hpcflow.state.loading import START, load_state, save_snapshot
from hpcflow.state.run_state import RunState
from hpcflow.views.loading import load_state_lazily
from support import REPOSITORY, wait_until


def names(user, *args):
    return [json.loads(line)["name"] for line in user.hpcflow("ls", "--json", *args).stdout.splitlines()]


def test_json_has_exactly_the_promised_keys(failed, collatz):
    row = failed.tasks()["stage0.Work0"]
    assert list(row) == ["name", "state", "attempts", "exit_code", "reason", "job", "host", "output"]
    assert (row["state"], row["attempts"], row["exit_code"], row["output"]) == ("failed", 2, 3, None)
    assert row["job"] and row["host"]
    assert collatz.tasks()["result"]["output"] == [5, 16, 8, 4, 2, 1]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["Sum"], ["stage2.Sum"]),
        (["run.instance", "*Row[01]"], ["stage1.ExtractRow0", "stage1.ExtractRow1"]),
        (["PartialSum"], [f"stage1.PartialSum{n}" for n in range(3)]),
        (["stage0", "Cat", "--sort", "name"], ["stage0.GenerateInput", "stage3.Cat"]),
        (["-s", "failed"], []),
    ],
)
def test_patterns_choose_tasks(sums, args, expected):
    assert names(sums, *args) == expected


def test_states_choose_tasks_and_reasons_name_the_culprit(failed):
    assert names(failed, "Work", "--state", "done") == [f"stage0.Work{n}" for n in range(32, 40)]
    assert len(names(failed, "-s", "failed,cancelled")) == 64
    assert failed.tasks()["stage0.After7"]["reason"] == "stage0.Work7 failed"
    assert "exit code 3: stage0.Work2: no convergence after 14 cycles" in failed.hpcflow("ls", "Work2").stdout


def test_the_two_orders(collatz):
    by_flow, by_name = names(collatz), names(collatz, "--sort", "name")
    assert by_name == sorted(by_flow)
    assert by_flow.index("arrived-001") < by_flow.index("iteration-002/parity") < by_flow.index("result")


def test_the_table_shows_outputs_and_which_way_each_condition_went(collatz):
    text = collatz.hpcflow("ls").stdout
    assert re.search(r"iteration-001/parity +done .* false -> odd\n", text)
    assert re.search(r"arrived-005 +done .* true -> finish\n", text)
    lines = collatz.hpcflow("ls", "tree/iteration-002/parity", "-c", "branch,needs,run,output").stdout
    assert lines.split() == ["BRANCH", "NEEDS", "RUN", "OUTPUT", "even", "2/2", "is_even", "true"]


def test_every_column_in_the_help_can_be_shown(failed):
    columns = re.search(r"Any of: (.*?)\.", failed.hpcflow("ls", "--help").stdout, re.DOTALL)[1]
    heading = failed.hpcflow("ls", "-c", columns).stdout.splitlines()[0]
    assert heading.split() == columns.upper().replace(",", " ").split()


def test_csv_has_parameters_outputs_and_reasons_and_no_formulas(odd_names):
    rows = list(csv.DictReader(io.StringIO(odd_names.hpcflow("ls", "--csv").stdout)))
    assert [row["output.said"] for row in rows] == ["", "'=1+1", '\'@a,"b"\nc', ""]
    assert rows[1]["output.number"] == "-5"
    assert [row["input.text"] for row in rows] == ["", "'=1+1", '\'@a,"b"\nc', "fail"]
    assert rows[3]["reason"].startswith("ValueError: </pre>")


def test_a_commands_output_is_what_it_printed(sums):
    assert sums.hpcflow("ls", "Sum", "-c", "output").stdout == "OUTPUT\n31\n"
    (row,) = csv.DictReader(io.StringIO(sums.hpcflow("ls", "Sum", "--csv").stdout))
    assert row["output"] == "31"
    assert sums.hpcflow("view", "Sum").stdout.endswith("stdout:\n  31\n")


def test_view_shows_every_attempt_and_the_error(failed):
    text = failed.hpcflow("view", "stage0.Work1").stdout
    assert text.startswith("stage0.Work1: failed, exit code 3\n")
    assert "bin/work.sh 1\n" in text
    assert "1 core, 1G" in text
    assert re.findall(r"^(\d) +\S+ +\S+ +[-\d]+ [:\d]+ +\S+s +[.\d]+M +exit code 3$", text, re.M) == [
        "1",
        "2",
    ]
    assert "no convergence after 7 cycles" in text


def test_view_shows_a_functions_inputs_and_output(collatz, odd_names):
    text = " ".join(collatz.hpcflow("view", "iteration-002/parity").stdout.split())
    assert "run is_even inputs number = iteration-001/following output true branch even" in text
    assert 'raise ValueError("</pre>' in odd_names.hpcflow("view", "é 日本").stdout
    assert 'raise ValueError("</pre>' in odd_names.hpcflow("logs", "é 日本").stdout


def test_logs_of_each_stream_and_attempt(failed):
    error = "stage0.Work1: no convergence after 7 cycles\n"
    assert failed.hpcflow("logs", "Work1").stdout == "attempt 2\n" + error
    assert failed.hpcflow("logs", "Work1", "--stderr").stdout == error
    assert failed.hpcflow("logs", "Work1", "--stdout", "--attempt", "1").stdout == "attempt 1\n"
    assert "(cancelled) has printed nothing" in failed.hpcflow("logs", "After1").stderr


def test_logs_are_followed_until_the_task_ends(gated):
    head = gated.start_submit("gated", "-j", "3")
    wait_until(lambda: gated.hpcflow("view", "Work0", expect=None).returncode == 0)
    follower = gated.start("hpcflow", "logs", "Work0", "-f")
    assert follower.stdout.readline() == "before\n"
    gated.write("go", "")
    assert gated.finish(follower).stdout == "after\n"
    gated.finish(head)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["view", "stage1.ExtractRaw2"], "Did you mean 'stage1.ExtractRow2'?"),
        (["logs", "PartailSum1"], "Did you mean 'PartialSum1'?"),
        (["view", "stage1.ExtractRow3"], "Did you mean 'stage1.ExtractRow2'?"),
        (["view", "ExtractRow"], "Name one of: stage1.ExtractRow0, "),
        (["logs", "Sum", "--attempt", "2"], "no logs of an attempt 2"),
        (["ls", "Summ"], "Did you mean 'Sum'?"),
        (["ls", "-s", "faild"], "Did you mean 'failed'?"),
        (["ls", "-c", "nmae"], "Did you mean 'name'?"),
        (["ls", "gone.instance"], "is not an instance"),
        (["graph", "-o", "picture.png"], ".html or .svg or .dot"),
        (["report", "-o", "nowhere/page.html"], "cannot write nowhere/page.html"),
        (["stauts"], "Did you mean 'status'?"),
    ],
)
def test_a_mistake_gets_its_fix(sums, args, message):
    assert message in sums.hpcflow(*args, expect=2).stderr


def test_a_task_that_ran_again_shows_both_attempts(user):
    user.submit(REPOSITORY / "examples" / "collatz" / "workflow.py")
    user.hpcflow("resume", "--rerun", "sequence-004")
    assert re.findall(r"^(\d) .* done$", user.hpcflow("view", "sequence-004").stdout, re.M) == ["1", "2"]
    assert user.tasks()["sequence-004"]["attempts"] == 2
    graphviz()
    assert "sequence-004: done" in (user.folder / user.hpcflow("report").stdout.strip()).read_text()


def test_an_output_too_large_for_a_marker_is_listed_whole(user):
    user.write(
        "workflow.py",
        """
        import hpcflow.branching as tb

        @tb.workflow
        class Main:
            @tb.define
            def numbers(self):
                return list(range(20_000))

        def workflow(runner):
            runner.run_workflow(Main())
        """,
    )
    user.submit("workflow.py")
    assert user.tasks()["numbers"]["output"] == list(range(20_000))
    assert "19999]" in user.hpcflow("view", "numbers").stdout
    assert len(user.hpcflow("ls").stdout) < 400


def test_a_large_run_is_loaded_lazily_only_while_its_snapshot_is_whole(many, user):
    shutil.copytree(many.instance, user.instance)
    layout = Layout(str(user.instance))
    state, position = load_state(layout)
    save_snapshot(layout, state, position)
    assert list(load_state_lazily(layout)[0].graph.nodes) == state.graph.nodes
    text = user.hpcflow("view", "child777").stdout
    assert text.startswith("main.child777: done\n")
    save_snapshot(layout, RunState(), START)
    assert load_state_lazily(layout) is None
    assert user.hpcflow("view", "child777").stdout == text


def test_without_graphviz_the_report_lacks_only_its_graph(user):
    user.submit(REPOSITORY / "examples" / "sum-numbers")
    user.write("broken/pygraphviz.py", "raise ImportError('libX11.so.6: cannot open shared object file')")
    user.env["PYTHONPATH"] = str(user.folder / "broken")
    assert "libxrender1" in user.hpcflow("graph", "-o", "graph.svg", expect=1).stderr
    user.hpcflow("report", "-o", "report.html")
    page = (user.folder / "report.html").read_text()
    assert "TotalSum" in page
    assert "Graphviz cannot be loaded" in page
