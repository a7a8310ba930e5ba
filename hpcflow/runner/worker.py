"""A warm process that runs parcels, one task at a time."""

from __future__ import annotations

import time
from typing import NoReturn

from hpcflow.graph.values import Delivered, Key
from hpcflow.instance.markers import Returned
from hpcflow.instance.messages import PARCELS
from hpcflow.runner.attempt import Attempt, left_something_running
from hpcflow.runner.link import Link
from hpcflow.runner.shift import Shift
from hpcflow.runner.wire import Idle, Run


def serve(link: Link) -> NoReturn:
    while True:
        order = link.next_order()
        if isinstance(order, Run):
            _run(link, order)


def _run(link: Link, order: Run) -> None:
    parcel = PARCELS.decode(order.parcel)
    shift = Shift(link, parcel.resources, order.slot)
    kind = Attempt
    if not shift.is_plain:
        from hpcflow.launch.attempt import LaunchedAttempt

        kind = LaunchedAttempt
    seconds, job_end = parcel.resources.seconds, link.setting.job_end
    carried: dict[Key, Delivered] | None = {}  # the last task's outputs, if it succeeded
    spoilt, longest = False, 0.0
    for place, item in enumerate(parcel.items):
        now = time.monotonic()
        too_late = now + (seconds or 1.2 * longest) > job_end and (place or not order.fresh)
        if spoilt or too_late or now > link.board.lease or not link.take_token():
            break
        group = parcel.groups[item.group]
        # A site's rule for "*" is not meant for machinery.
        attempt = (Attempt if group.hidden else kind)(shift, group, item)
        if item.chained and not (carried is not None and attempt.take_over(carried)):
            link.outbox.append(Returned([item.task]))
            carried = None
            continue
        carried = attempt.perform()
        longest = max(longest, time.monotonic() - now)
        spoilt = not group.spawns and type(attempt) is Attempt and left_something_running()
    link.send(Idle(spoilt))
