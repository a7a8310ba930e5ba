"""The head's pure core: events in, records and instructions out. It has no clock, file or process."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from hpcflow.backend import JobKey, Queue, Refused
from hpcflow.head.closing import Closing
from hpcflow.head.desk import Desk, Discard, Instruction, Tell, Withdraw
from hpcflow.head.dispatch import Dispatcher
from hpcflow.head.pools import Pools
from hpcflow.head.promises import Promises
from hpcflow.head.supply import Supply
from hpcflow.head.witness import Witness
from hpcflow.instance import markers
from hpcflow.instance.journal import MarkersRead, Record, Withdrawn
from hpcflow.instance.messages import Adopted, Kill, Stop
from hpcflow.state.task_graph import READY
from hpcflow.util.units import NEVER


class Core:
    """Set `desk.now`, report what has happened, and call `decide`."""

    def __init__(self, desk: Desk) -> None:
        self.desk, self.state, self.graph = desk, desk.state, desk.graph
        self.pools = Pools(desk)
        self.dispatcher = Dispatcher(desk, self.pools)
        self.promises = Promises(desk)
        self.witness = Witness(desk, self.pools, self.dispatcher)
        self.supply = Supply(desk, self.pools, self.dispatcher, self.promises, self.witness)
        self.closing: Closing | None = None
        self.finished = False
        self._adopt()

    def _adopt(self) -> None:
        """Pick up where the last head left off."""
        desk, state, graph = self.desk, self.state, self.graph
        graph.clear_events()
        graph.to_kill = list(graph.cancel_requested)
        graph.became_ready = [
            run for n in graph.nodes if READY in n.states for run in graph.ranges_in_state(n, READY)
        ]
        for name in state.runners:
            desk.do(Tell(name, Adopted(desk.epoch)))
        for name, parcel in state.parcels.items():
            if not parcel.runner:
                desk.do(Withdraw(name))

    def heard(self, heard: MarkersRead) -> None:
        desk, state, runner, lines = self.desk, self.state, heard.runner, heard.markers
        self.witness.heard_from(runner)
        # Once the markers are applied, nothing shows whether these were known.
        strays = [m for m in lines if type(m) is markers.Claimed and m.parcel not in state.parcels]
        # What tasks print is in their own files already.
        desk.record(MarkersRead(runner, heard.offset, [m for m in lines if type(m) is not markers.Printed]))
        if strays:  # from a head whose log no longer counts
            desk.dismissed.add(runner)
            desk.do(Tell(runner, Stop()))
        for marker in lines:
            if type(marker) is markers.Finished:
                if marker.outcome.reason == "ok" and not strays:
                    self.dispatcher.estimate_for(marker.task).add(marker.seconds)
            elif type(marker) is markers.Claimed:
                self.dispatcher.taken(marker.parcel)
                desk.do(Discard(marker.parcel, runner))
                if self.graph.cancel_requested and (parcel := state.parcels.get(marker.parcel)):
                    self.graph.to_kill += (
                        task for task in parcel.tasks if task in self.graph.cancel_requested
                    )
            elif type(marker) is markers.Watching:
                self.promises.watch(marker.task, marker.keys)
            elif type(marker) is markers.Parked:
                self.promises.check_parked(marker.task)
            elif type(marker) is markers.Returned and marker.behind and not strays:
                self.dispatcher.estimate_for(marker.tasks[0]).add(marker.behind)
            elif type(marker) is markers.Hello and runner in state.runners:
                self.witness.arrived(runner)
                if not marker.token.startswith(f"{desk.prefix}{desk.epoch}-"):
                    desk.do(Tell(runner, Adopted(desk.epoch)))
        self.desk.changed |= any(type(marker) is not markers.Alive for marker in lines)

    def submitted(self, token: str, answer: list[str] | Refused) -> None:
        self.supply.submitted(token, answer)

    def polled(self, local: bool, queue: Queue | None) -> None:
        """`queue` is None if the query failed."""
        self.witness.polled(local, queue)
        self.desk.changed = True

    def audited(self, parcel_files: Iterable[str], out_of_memory: Collection[JobKey] = ()) -> None:
        self.witness.audited(parcel_files, out_of_memory)
        self.desk.changed = True

    def withdrawn(self, parcel: str) -> None:
        self.desk.record(Withdrawn(parcel))
        self.dispatcher.taken(parcel)
        self.desk.do(Discard(parcel, "head"))
        self.desk.changed = True

    def cancel_failed(self) -> None:
        if self.closing:
            self.closing.cancel_failed()

    def decide(self) -> tuple[list[Record], list[Instruction]]:
        """Call again at `desk.wake_at`, or at once if there were instructions."""
        desk = self.desk
        desk.wake_at = NEVER
        if self.graph.open and not self.state.stopping:
            self._advance()
        if self.state.stopping or not self.graph.open:
            self.closing = self.closing or Closing(desk, self.witness)
            self.finished = self.closing.decide()
        self.witness.decide()
        turn = desk.records, desk.instructions
        desk.records, desk.instructions = [], []
        return turn

    def _advance(self) -> None:
        desk, graph = self.desk, self.graph
        while True:
            self.promises.decide()
            self.pools.take_in()
            if self.state.stopping:
                return
            self.dispatcher.decide()
            if not (graph.resolved or graph.became_ready or self.pools.have_work):
                self.promises.break_deadlock()
            if not (graph.resolved or graph.became_ready):
                break
        self.supply.decide()
        self.dispatcher.decide()
        victims: dict[str, list[int]] = {}
        for task in graph.to_kill:
            if parcel := self.state.parcel_of.get(task):
                victims.setdefault(parcel.name, []).append(task)
        graph.to_kill = []
        for name, tasks in victims.items():
            runner = self.state.parcels[name].runner
            desk.do(Tell(runner, Kill(tasks)) if runner else Withdraw(name))
