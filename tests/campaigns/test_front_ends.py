"""What all front ends have in common."""

import pytest

from hpcflow.graph.front_end import FrontEnd, open_front_end
from support import REPOSITORY

NAMES = sorted(path.parent.name for path in REPOSITORY.glob("hpcflow/*/front_end.py"))
NAMES.remove("graph")


@pytest.mark.parametrize("name", NAMES)
def test_a_front_end_has_the_whole_interface(name):
    wanted = {*FrontEnd.__annotations__, *(member for member in vars(FrontEnd) if member[0] != "_")}
    assert wanted <= vars(open_front_end(name)).keys()


@pytest.mark.parametrize("workflow", ["square.py", "collatz/workflow.py"])
@pytest.mark.parametrize("command", ["plan", "graph", "submit"])
def test_only_flowir_takes_the_options_of_a_package(user, command, workflow):
    done = user.hpcflow(command, REPOSITORY / "examples" / workflow, "-i", "a", "-p", "b", expect=2)
    assert "-i: this option is for FlowIR packages." in done.stderr
    assert "-p: this option is for FlowIR packages." in done.stderr


def test_objects_from_python_stay_out_of_the_manifest(user):
    program = f"""
        import hpcflow
        run = hpcflow.submit({str(REPOSITORY / "examples/square.py")!r}, num=2, instance="run.instance")
        for number in 3, None:
            run.wait()
            assert '"objects"' not in (run.instance / ".hpcflow/manifest.json").read_text()
            if number:
                run.update(num=number)
    """
    printed = user.run("python", user.write("program.py", program)).stdout
    assert "Result is 16." in printed
    assert "Result is 81." in printed
