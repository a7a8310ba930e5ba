"""Which outcomes count when a job is signalled, or killed outright, just after a task has ended."""

import pytest

from hpcflow.graph.model import Group
from hpcflow.graph.outcomes import Outcome
from hpcflow.instance import journal, markers
from hpcflow.instance.logs import read_lines
from hpcflow.instance.timing import RateLimit
from hpcflow.runner.reporter import Reporter
from hpcflow.state.apply import apply
from hpcflow.state.run_state import RunState
from hpcflow.state.task_graph import DONE, FAILED, READY, SKIPPED


@pytest.mark.parametrize(
    ("outcome", "then", "state"),
    [
        (Outcome(), "lives", DONE),
        (Outcome(), "signalled", DONE),
        (Outcome(), "warned, lives", DONE),
        (Outcome(), "warned, signalled", READY),
        (Outcome(), "killed", DONE),
        (Outcome("error", 1), "lives", FAILED),
        (Outcome("error", 1), "signalled", READY),
        (Outcome("error", 1), "killed", READY),
        (Outcome("error", 1, then="skip"), "lives", SKIPPED),
        (Outcome("error", 1, then="skip"), "signalled", READY),
    ],
)
def test_an_outcome_counts_only_if_no_signal_follows_it(tmp_path, outcome, then, state):
    reporter = Reporter(str(tmp_path / "log"), 1, RateLimit(1000), None)
    reporter.add(markers.Hello("token", 0, "1", "host", 0), 0)
    reporter.add(markers.Claimed("parcel"), 0)
    reporter.add(markers.Finished(1, 0, 0.5, Outcome("error", 1)), 9.9)  # holds up what follows it
    if "warned" in then:
        reporter.beware(9.99)
    reporter.add(markers.Finished(0, 0, 0.5, outcome), 10)
    reporter.write(10.01)
    if "signalled" in then:
        reporter.disown()
    if then != "killed":
        reporter.write(12)
    run = RunState()
    apply(run, journal.Defined([Group("task", "", replicas=2)]))
    apply(run, journal.Published("parcel", [1, 0]))
    apply(run, journal.MarkersRead("runner", 0, read_lines(str(tmp_path / "log"), 0, markers.MARKERS)[0]))
    apply(run, journal.RunnerLost("runner"))
    assert run.graph.state_of(0) == state
