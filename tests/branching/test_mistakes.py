"""Each mistake is reported with its file, line, workflow, branch and task."""

import textwrap

import pytest

from hpcflow.util.errors import HpcflowError, InputError

INNER = """
@tb.workflow
class Inner:
    size = tb.var()

    @tb.define
    def t(self):
        return self.size
"""


def member(name, *decorators, returns='tb.node("add", a=1)'):
    above = "".join(f"@tb.{decorator}\n" for decorator in decorators or ["task"])
    return f"{above}def {name}(self):\n    return {returns}\n"


def main(*members):
    """The class starts at line 2 of its file, and its first member at line 5."""
    body = textwrap.indent("".join(members), "    ")
    return f"@tb.workflow\nclass Main:\n    flag = tb.var(default=False)\n{body}{INNER}"


A_IN_X = member("a", 'branch("x")', "task")


@pytest.mark.parametrize(
    ("workflow", "message"),
    [
        (main(A_IN_X), ": workflow Main has nothing in the branch 'entry'"),
        (
            main(member("a"), member("b", 'branch("entry", loop=True)', "task")),
            "workflow.py:8: workflow Main, branch entry, task b: it has loop=True, but a has loop=False",
        ),
        (
            main(member("b", 'jump("x")', "task"), member("c", '_if(true="x")', "task"), A_IN_X),
            "task c: it has @tb._if, and b has @tb.jump('x')",
        ),
        (
            main(member("b", '_if(true="x")', "task"), member("c", '_if(true="x")', "task"), A_IN_X),
            "A branch has one way out",
        ),
        (
            main(member("b", 'jump("x")', "task"), member("c", 'jump("entry")', "task"), A_IN_X),
            "A branch has one way out",
        ),
        (main(member("b", 'jump("x")', '_if(true="x")', "task"), A_IN_X), "both @tb._if and @tb.jump"),
        (main(member("b", 'jump("x")', 'jump("y")', "task"), A_IN_X), "Main.b has @tb.jump twice"),
        (main(member("b", "task", 'jump("x")')), "workflow.py:6: Main.b: @tb.jump is not above a task"),
        (main(member("b", "task", "fixedpoint")), "@tb.fixedpoint is not above a task"),
        (main(member("b", "branch", "task")), "@tb.branch needs the name of a branch"),
        (main(member("b", "_if()", "task")), "@tb._if needs either true= and false="),
        (main(member("b", "task", "task")), "made from a plain method"),
        (main(member("b", "task(resources={'cpus': 2})")), "is not a Resources object"),
        (main(member("b", "dynamical_workflow_generator")), "a generator needs a dict"),
        (main(member("b", "dynamical_workflow_generator({'init': '*'})")), "'init' cannot be the name"),
        (main(member("b", '_if(true="entry")', "subworkflow")), "subworkflow b: @tb._if needs a result"),
        (main(member("b", 'jump("entri")', "task")), "no branch 'entri' to go to.\n  Did you mean 'entry'?"),
        (main(member("b", '_if({1: "y"})', "task")), "task b: there is no branch 'y'"),
        (main(member("b"), "def __init__(self): ...\n"), "cannot define __init__"),
        (
            main(member("b"), member("sub", 'branch("x")', "subworkflow", returns="Inner(sise=1)")),
            "workflow.py:11: workflow Main, branch x, subworkflow sub: workflow Inner has no variable 'sise'",
        ),
        (main(member("sub", "subworkflow", returns="Inner()")), "Inner needs the variable 'size'"),
        ("import taskblaster as tb\n", "workflow.py:2: this imports TaskBlaster itself"),
    ],
)
def test_a_mistake_in_a_class_is_found_at_load(load, workflow, message):
    with pytest.raises(InputError) as caught:
        load(workflow)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("root", "message"),
    [
        ("Inner()", "workflow.py:11: workflow Inner needs the variable 'size'"),
        ("Inner(size=1, colour=2)", "has no variable 'colour'.\n  Its variables are: size."),
        ("Inner(1)", "by keyword only"),
        ("Inner", "Call the class: Inner(...)"),
        ("1 / 0", "workflow.py:11: ZeroDivisionError"),
        ("runner.run_workflow(Inner(size=1))", "two root workflows both have 't'"),
        ("runner.with_subdirectory('t').run_workflow(Inner(size=1))", "'t/t' would be in the folder of 't'"),
        ("runner.with_subdirectory('..')", "workflow.py:11: '..' cannot be a name"),
        ("type('Sub', (Inner,), {})(size=1)", "needs its own @tb.workflow"),
        ("", "it has no function `workflow`"),
    ],
)
def test_a_mistake_in_a_root_is_found_at_load(load, root, message):
    with pytest.raises(InputError) as caught:
        load(INNER, root)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("returns", "message"),
    [
        ("3", "its method returns 3, not a node"),
        ("Inner(size=1)", "Use @tb.subworkflow"),
        ('tb.node("ad", a=1)', "tasks.py has no function 'ad'.\n  Did you mean 'add'?"),
        ('tb.node("add", 1)', "by keyword only"),
        ("tb.node(self.flag)", "must be a function or its name"),
        ('tb.node("add", a=self.nothing)', "AttributeError: 'Main' object has no attribute 'nothing'"),
        ("1 if self.flag else 2", "cannot be true or false.\n  Move the test into a task, and choose"),
        ("self.flag == 1", "cannot be compared"),
        (
            "1 + self.flag",
            "self.flag is a reference, which has no value yet, so it cannot be used in arithmetic",
        ),
        ("[item for item in self.flag]", "looped over"),
        ('f"{self.flag}"', "turned into text"),
        ("range(self.flag)", "turned into a number"),
        ("{1: 2}[self.flag]", "a key"),
    ],
)
def test_a_wrong_method_is_warned_of_and_fails_only_its_task(load, evaluate, returns, message):
    workflow = main(member("wrong", returns=returns), member("right"))
    run = evaluate(workflow)
    assert run.states == {"wrong": "failed", "right": "done"}
    assert run.errors["wrong"].startswith(("workflow.py:5: ", "workflow.py:7: "))
    assert "workflow Main, branch entry, task wrong: " in run.errors["wrong"]
    assert message in run.errors["wrong"]
    assert load(workflow).warnings == [run.errors["wrong"]]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("self.a", "it refers to 'a', in the branch 'x', which has not been visited"),
        ("self.Phi(x=1)", "Phi has no default="),
        ("self.wrong", "in a cycle: wrong -> wrong"),
        ("self.sub", "the argument 'a' is the whole subworkflow 'sub'"),
        ("[self.sub]", "self.sub is the whole subworkflow 'sub'"),
        ("Inner(size=1)", "the whole workflow Inner"),
        ("Inner(size=1).t", "not part of this workflow"),
        ("self.sub.tt", "the subworkflow 'sub' has no tt.\n  Did you mean 't'?"),
        ("(n for n in ())", "the argument 'a' cannot be sent to a task"),
    ],
)
def test_a_wrong_argument_fails_only_its_task(evaluate, argument, message):
    wrong = member("wrong", returns=f'tb.node("add", a={argument})')
    run = evaluate(main(wrong, member("sub", "subworkflow", returns="Inner(size=1)"), A_IN_X))
    assert run.states == {"wrong": "failed", "sub/t": "done"}
    assert run.errors["wrong"].startswith("workflow.py:5: workflow Main, branch entry, task wrong: ")
    assert message in run.errors["wrong"]


@pytest.mark.parametrize(
    ("decorator", "returns", "message"),
    [
        ("task", 'tb.node("add", a=1, c=2)', "add has no parameter 'c'"),
        ("task", 'tb.node("add", b=1)', "add needs the argument 'a'"),
        ("task(tags={'gpu'})", 'tb.node("add", a=1)', "its tags (gpu) do not decide where it runs"),
    ],
)
def test_warnings(load, decorator, returns, message):
    [warning] = load(main(member("b", decorator, returns=returns))).warnings
    assert message in warning


def test_a_target_in_an_installed_package_is_looked_for_by_its_task(evaluate):
    run = evaluate(
        main(member("a", returns='tb.node("json.nothing")'), member("b", returns='tb.node("no.f")'))
    )
    assert "json has no function 'nothing'" in run.errors["a"]
    assert "there is no module 'no'" in run.errors["b"]


def test_phi_has_no_fallback(evaluate):
    late = member("late", 'branch("x")', "define", returns="self.Phi(default=1, x=2)")
    run = evaluate(main(member("b", 'jump("x")', "task"), late))
    assert "task late: control came from the branch 'entry', and Phi has no argument" in run.errors["late"]


def test_a_cycle_fails_the_tasks_in_it_and_cancels_those_after(evaluate):
    run = evaluate(
        main(
            member("a", "define", returns="self.sub.t"),
            member("sub", "subworkflow", returns="Inner(size=self.a)"),
            member("after", "define", returns="self.a"),
            member("free"),
        )
    )
    assert run.states == {"a": "failed", "sub/t": "failed", "after": "cancelled", "free": "done"}
    assert "cycle: a -> sub/t -> the variable sub/size -> a." in run.errors["a"]


def test_a_cycle_through_a_condition_does_not_hang(evaluate):
    run = evaluate("""
        @tb.workflow
        class Inner:
            go = tb.var()

            @tb._if(true="late")
            @tb.define
            def check(self):
                return self.go

            @tb.branch("late")
            @tb.define
            def answer(self):
                return True

        @tb.workflow
        class Main:
            @tb.subworkflow
            def sub(self):
                return Inner(go=self.sub.answer)
    """)
    assert "cycle" in run.errors["sub/check"]


@pytest.mark.parametrize(
    ("members", "done", "message"),
    [
        ([member("b", 'jump("entry")', "task")], 1, "leads to the branch 'entry' a second time"),
        ([member("b", '_if({"y": "x"})', "task"), A_IN_X], 1, "task b: its result 2 is not among the keys"),
        ([member("b", '_if({"y": "x"})', "define", returns="[]"), A_IN_X], 1, "not among the keys"),
        ([member("b", 'branch("entry", loop=True)', 'jump("entry")', "task")], 1000, "Only jumps lead round"),
        (
            [member("b", 'branch("entry", loop=True, max_visits=3)', '_if(true="entry")', "task")],
            3,
            "task b-003: the branch 'entry' has reached its limit of 3 visits",
        ),
        ([member("b"), member("sub", "subworkflow")], 1, "subworkflow sub: its method returns tb.node('add'"),
    ],
)
def test_a_control_flow_that_cannot_go_on_keeps_its_finished_tasks(evaluate, members, done, message):
    run = evaluate(main(*members), orders=1)
    [error] = run.errors.values()
    assert message in error
    assert len(run.outputs) == done


def test_a_loop_of_jumps_stops_at_its_first_failure(evaluate):
    run = evaluate(
        main(member("b", 'branch("entry", loop=True)', 'jump("entry")', "task", returns='tb.node("boom")'))
    )
    assert run.states == {"b-001": "failed"}


def test_endless_nesting_is_refused(evaluate):
    with pytest.raises(HpcflowError, match="nested more than 1,000 deep"):
        evaluate(
            main(member("a", "subworkflow", returns="Main()"), member("b", "subworkflow", returns="Main()"))
        )


@pytest.mark.parametrize(
    ("tasks", "message"), [("def f(:", "tasks.py:2: .*SyntaxError"), ("import nope", "tasks.py:2: .*'nope'")]
)
def test_a_broken_tasks_file_is_reported_once_at_load(load, tasks, message):
    with pytest.raises(InputError, match=message) as caught:
        load(main(member("a"), member("b")), tasks=tasks)
    assert len(caught.value.problems) == 1


def test_a_wrong_variable_is_located_where_it_is_given(evaluate):
    run = evaluate(main(member("sub", "subworkflow", returns="Inner(size=self.Phi(x=1))")))
    where = "workflow.py:5: workflow Inner, branch entry, task sub/t: the variable sub/size: Phi has no"
    assert run.errors["sub/t"].startswith(where)
