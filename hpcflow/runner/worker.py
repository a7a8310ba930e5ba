"""A warm process that runs parcels, one task at a time."""

from __future__ import annotations

import _thread
import os
import time
from typing import NoReturn

from hpcflow.graph.values import Delivered, Key
from hpcflow.instance.markers import Returned
from hpcflow.instance.messages import PARCELS
from hpcflow.runner.attempt import Attempt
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
    seconds, job_end = parcel.resources.seconds, link.setting.job_end
    carried: dict[Key, Delivered] | None = {}  # the last task's outputs, if it succeeded
    spoilt = False
    for place, item in enumerate(parcel.items):
        now = time.monotonic()
        too_late = seconds and now + seconds > job_end and (place or not order.fresh)
        if spoilt or too_late or now > link.board.lease or not link.take_token():
            break
        attempt = Attempt(shift, parcel.groups[item.group], item)
        if item.chained and not (carried is not None and attempt.take_over(carried)):
            link.outbox.append(Returned([item.task]))
            carried = None
            continue
        carried = attempt.perform()
        spoilt = not attempt.group.spawns and _left_something_running()
    link.send(Idle(spoilt))


def _left_something_running() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return _thread._count() > 0
    return True
