"""Which successes count."""

import pytest

from hpcflow.graph.model import GROUP_SHIFT, Group, Need
from hpcflow.graph.outcomes import LOST, SUCCESS
from hpcflow.instance import journal, markers
from hpcflow.instance.layout import FORMAT
from hpcflow.state.apply import apply
from hpcflow.state.run_state import RunState
from hpcflow.state.task_graph import CANCELLED, DONE, READY, WAITING
from hpcflow.state.validate import validate_state

PRODUCER, CONSUMER = 0, 1 << GROUP_SHIFT


@pytest.fixture
def chain():
    """A producer and its consumer, in one parcel that a runner has claimed."""
    state = RunState()
    apply(state, journal.Defined([Group("producer", ""), Group("consumer", "", needs=(Need("producer"),))]))
    apply(state, journal.Published("parcel", [PRODUCER, CONSUMER]))
    read_markers(state, markers.Hello("token", 0, "1", "host", 0), markers.Claimed("parcel"))
    return state


def read_markers(state, *lines, runner="runner"):
    apply(state, journal.MarkersRead(runner, 0, list(lines)))
    validate_state(state)


def states(state):
    return [state.graph.state_of(task) for task in (PRODUCER, CONSUMER)]


@pytest.mark.parametrize(("producers", "expected"), [(SUCCESS, [DONE, DONE]), (LOST, [READY, WAITING])])
def test_a_chained_success_counts_only_if_its_producers_does(chain, producers, expected):
    """The producer seemed to succeed, so the consumer ran, but it was the job's signal that had ended it."""
    read_markers(chain, markers.Finished(PRODUCER, 0, 1, producers), markers.Finished(CONSUMER, 0, 1))
    assert states(chain) == expected


def test_a_provisional_success_counts_for_nothing_behind_a_producer_that_was_lost(chain):
    read_markers(chain, markers.Provisional(CONSUMER, markers.Finished(CONSUMER, 0, 1)))
    apply(chain, journal.RunnerLost("runner"))
    assert states(chain) == [READY, WAITING]


def test_a_lost_runners_late_success_does_not_count(chain):
    apply(chain, journal.RunnerLost("runner"))
    apply(chain, journal.Published("again", [PRODUCER]))
    read_markers(chain, markers.Hello("token", 1, "2", "host", 0), markers.Claimed("again"), runner="second")
    read_markers(chain, markers.Finished(PRODUCER, 0, 1))
    assert chain.graph.counts[DONE] == 0


def test_the_check_of_invariants_notices_a_task_that_nobody_holds(chain):
    chain.release(PRODUCER)
    with pytest.raises(AssertionError, match="held by nobody"):
        validate_state(chain)


@pytest.mark.parametrize(("format", "reopened"), [(1, READY), (FORMAT, CANCELLED)])
def test_a_journal_is_read_by_the_rules_of_its_own_format(format, reopened):
    """A head of format 1 ran a cancelled grandchild after an update, and its journal holds that attempt."""
    root, middle, leaf = (Group(name, "", grows=True) for name in ("root", "middle", "leaf"))
    state = RunState()
    apply(state, journal.HeadStarted("", 0, state.settings, format=format))
    apply(state, journal.Defined([root]))
    read_markers(state, markers.Hello("token", 0, "1", "host", 0))

    def run(task, *lines):
        apply(state, journal.Published("parcel", [task]))
        read_markers(state, markers.Claimed("parcel"), *lines, markers.Finished(task, 0, 1))

    run(0, markers.Created(0, [middle]))
    run(
        1 << GROUP_SHIFT,
        markers.Created(1 << GROUP_SHIFT, [leaf]),
        markers.Cancelling(1 << GROUP_SHIFT, "leaf"),
    )
    apply(state, journal.Defined([root]))
    run(0, markers.Created(0, [middle]))
    apply(state, journal.Reopened())
    assert state.graph.state_of(2 << GROUP_SHIFT) == reopened
