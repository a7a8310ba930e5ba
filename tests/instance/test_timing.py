"""The inequalities in the docstring of `hpcflow.instance.timing`."""

from hypothesis import given
from hypothesis import strategies as st

from hpcflow.instance import timing as t
from hpcflow.site.model import Timing

seconds = st.floats(0, 10_000)


@given(grace=seconds, pace=seconds, idle=seconds)
def test_those_that_depend_on_the_site(grace, pace, idle):
    assert t.inbox_interval(pace, grace) <= t.lease(grace) / 2
    assert t.fence_delay(grace) >= grace + t.lease(grace)
    assert t.idle_limit(Timing(idle=idle), pace) >= 2 * pace


def test_those_between_constants():
    assert 3 * t.HEAD_HEARTBEAT <= t.HEAD_LEASE
    assert 3 * t.PULL_HEARTBEAT <= t.PULL_LEASE
    assert t.EPOCH_CHECK < t.HEAD_LEASE - t.HEAD_HEARTBEAT
    assert t.HEAD_LEASE + t.HEAD_HEARTBEAT < t.HEAD_HANDOVER
    assert t.LAUNCHER_EXIT < t.KILL_WAIT < t.JOB_END_MARGIN
    assert t.KILL_WAIT + t.HOLD_BACK < t.LOCAL_RUNNER_EXIT < t.SHUTDOWN_LIMIT
    assert t.LOCAL_IDLE < t.SINGLE_PASS_QUIET
