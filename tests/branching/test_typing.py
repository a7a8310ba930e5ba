from support import REPOSITORY

WORKFLOW = """
import hpcflow.branching as tb

def double(number: int) -> int:
    return 2 * number

@tb.workflow
class Inner:
    number: int = tb.var()
    label: str = tb.var(default="")

    @tb.branch("entry", loop=True)
    @tb._if(true="entry")
    @tb.task(resources=tb.Resources(cpus=2))
    def doubled(self) -> tb.Node[int]:
        return tb.node(double, number=tb.Phi(default=self.number, entry=self.doubled))

@tb.workflow
class Outer:
    @tb.subworkflow
    def inner(self) -> Inner:
        return Inner(number=1)

    @tb.task
    def again(self) -> tb.Node[int]:
        reveal_type(self.inner.doubled)
        return tb.node(double, number=self.inner.label)

def workflow(runner: tb.Runner) -> None:
    runner.run_workflow(Inner(numbr=1))
"""


def test_a_type_checker_follows_references(user):
    user.write("flow.py", WORKFLOW)
    user.env["MYPYPATH"] = str(REPOSITORY)
    lines = user.run("mypy", "--strict", "--follow-imports=silent", "flow.py", expect=1).stdout.splitlines()
    findings = [line for line in lines if "error:" in line or "Revealed" in line]
    assert {line.split(":")[1] for line in findings} == {"25", "26", "29"}
    assert 'int"' in findings[0]
