"""What a worker and its guest say to each other, as lines through two named pipes in the instance.

Unlike descriptors, those pass through any launcher and container, and unlike a socket they need no port.
"""

from __future__ import annotations

from msgspec import json

from hpcflow.graph.model import Group
from hpcflow.graph.outcomes import Outcome
from hpcflow.graph.resources import Resources
from hpcflow.graph.values import Delivered, Key
from hpcflow.instance import markers
from hpcflow.instance.markers import LogLine
from hpcflow.instance.messages import TaskSpec

ORDERS, REPORTS = "orders", "reports"
# A rank that fails may be on any node, so it leaves its Outcome in a file whose name starts like this.
FAILURE = "failure-"


class Task(LogLine, tag="task"):
    root: str
    group: Group
    item: TaskSpec
    resources: Resources
    values: list[tuple[Key, Delivered]]
    patience: float  # for a producer's files to show


class Arrived(LogLine, tag="arrived"):
    values: list[tuple[Key, Delivered]]


class Ready(LogLine, tag="ready"):
    """The guest has started, and all its ranks have found each other."""


class Wait(LogLine, tag="wait"):
    keys: list[Key]
    timeout: float | None


class Done(LogLine, tag="done"):
    outcome: Outcome
    cpu: float
    memory: int
    spoilt: bool  # it is not to run another task


Request = (
    markers.OutputSet | markers.Created | markers.Watching | markers.Cancelling | markers.Tolerating | Wait
)
Report = Ready | Done | Request
decode_order = json.Decoder(Task | Arrived).decode
decode_report = json.Decoder(Report).decode
