"""A process that runs Python tasks for a worker: in other software, in a container, or as an MPI rank."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import signal
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from msgspec import json
from msgspec.structs import replace

from hpcflow.graph.model import REPLICA_MASK, Group
from hpcflow.graph.outcomes import SUCCESS, Outcome
from hpcflow.graph.values import Delivered, Key, Value
from hpcflow.instance import markers
from hpcflow.instance.files import await_file, write_whole
from hpcflow.instance.layout import Layout
from hpcflow.instance.logs import encode_lines, write_all
from hpcflow.launch import channel
from hpcflow.launch.channel import Arrived, Done, Ready, Report, Task, Wait
from hpcflow.launch.mismatch import mismatch
from hpcflow.launch.world import import_mpi, lone_communicator
from hpcflow.runner.attempt import RSS_UNIT, call_entry, left_something_running, outcome_of_error
from hpcflow.util.errors import HpcflowError


class Pipes:
    def __init__(self, folder: str) -> None:
        try:
            self._reports = os.open(f"{folder}/{channel.REPORTS}", os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            raise HpcflowError("the MPI launcher must start rank 0 on the node that it runs on.") from None
        os.set_blocking(self._reports, True)
        self._orders = open(f"{folder}/{channel.ORDERS}", "rb")  # noqa: SIM115

    def send(self, report: Report) -> None:
        write_all(self._reports, encode_lines([report]))

    def receive(self) -> Any:
        if not (line := self._orders.readline()):
            leave(1)  # the worker has gone
        return channel.decode_order(line)


class Visit:
    """The `Context` of a task in a guest. Rank 0 has the pipes, and passes its requests to the worker."""

    def __init__(self, task: Task, pipes: Pipes | None, world: Any) -> None:
        item, self._pipes, self._world = task.item, pipes, world
        self._task, self.rank = item.task, world.rank if world else 0
        self._patience = task.patience
        self.root, self.group, self.resources = task.root, task.group, task.resources
        self.replica = item.task & REPLICA_MASK
        self.name, relative = task.group.task_name(self.replica), task.group.task_folder(self.replica)
        self.folder, self._checkpoint = (
            f"{self.root}/{relative}",
            f"{Layout(self.root).checkpoints}/{relative}",
        )
        self.attempt, self.restarts, self.in_place = item.attempt, item.restarts, item.in_place
        self.environ: Mapping[str, str] = os.environ
        self.skipped: Collection[str] = frozenset(item.skipped)
        self._values: dict[Key, Delivered] = dict(task.values)
        self.values: Mapping[Key, Delivered] = self._values
        self.children: set[str] = set()  # the names of those that a rank of several has created

    def _ask(self, request: channel.Request) -> None:
        if self._pipes:
            self._pipes.send(request)

    def communicator(self) -> Any:
        return self._world or lone_communicator()

    def enter(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        os.chdir(self.folder)

    def await_file(self, path: str, size: int) -> bool:
        return await_file(os.path.join(self.root, path), size if self._patience else 0, self._patience)

    def checkpoint(self) -> str:
        os.makedirs(self._checkpoint, exist_ok=True)
        return self._checkpoint

    def environment_for(self, env: Mapping[str, str]) -> dict[str, str]:
        return dict(env)

    def run(self, argv: Sequence[str], env: Mapping[str, str], launches: bool = False) -> Outcome:
        raise HpcflowError("only a task that spawns can run a program.")

    def output(self, name: str, value: Value) -> None:
        self._ask(markers.OutputSet(self._task, name, value))

    def create(self, groups: Iterable[Group]) -> None:
        created = list(groups)
        self.children.update(group.name for group in created if self._world)
        self._ask(markers.Created(self._task, created))

    def watch(self, keys: Iterable[Key]) -> None:
        self._ask(markers.Watching(self._task, list(keys), 0))

    def wait(self, keys: Collection[Key], timeout: float | None = None) -> list[Key]:
        if not self._pipes:
            raise HpcflowError("only rank 0 can wait for a value.\n  Read it there, and share it with bcast.")
        _flush()
        self._pipes.send(Wait(list(keys), timeout))
        arrived: Arrived = self._pipes.receive()
        self._values.update(arrived.values)
        return [key for key, _ in arrived.values]

    def cancel(self, name: str) -> None:
        self._ask(markers.Cancelling(self._task, name))

    def tolerate(self, names: Iterable[str]) -> None:
        self._ask(markers.Tolerating(self._task, list(names)))


def serve(folder: str, ranks: int, launcher: str) -> None:
    sys.stdout = open(1, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if ranks > 1:
        _serve_as_rank(folder, ranks, launcher)
        return
    pipes = Pipes(folder)
    pipes.send(Ready())
    while True:
        cpu = time.process_time()
        outcome = _perform(Visit(pipes.receive(), pipes, None))
        pipes.send(Done(outcome, time.process_time() - cpu, _peak_memory(), left_something_running()))


def _serve_as_rank(folder: str, ranks: int, launcher: str) -> None:
    """A world serves one task: stray messages could reach the next, and idle ranks would hold the slot."""
    rank = 0
    try:
        mpi = import_mpi()
        world, rank = mpi.COMM_WORLD, mpi.COMM_WORLD.rank
        if world.size != ranks:
            _fail(folder, rank, mismatch(launcher, f" (MPI sees {world.size} of {ranks})"))
        ours = world.Dup()  # apart from the task's own messages
        pipes = None if rank else Pipes(folder)
        if pipes:
            pipes.send(Ready())
        task: Task = ours.bcast(pipes.receive() if pipes else None)
        for product in task.item.products if task.patience and rank else ():
            await_file(f"{task.root}/{product.path}", product.size, task.patience)
        visit = Visit(task, pipes, world)
        outcome = _perform(visit)
        if outcome.reason != "ok" or outcome.then:
            _fail(folder, rank, replace(outcome, error=_placed(outcome.error, f"on rank {rank} of {ranks}")))
        if not mpi.Is_finalized():
            _meet(ours, visit.children)
        if pipes:
            pipes.send(Done(outcome, time.process_time(), _peak_memory(), spoilt=True))
        if not mpi.Is_finalized():
            mpi.Finalize()
    except Exception as error:
        _fail(folder, rank, outcome_of_error(error))
    leave(0)


def _placed(error: str, place: str) -> str:
    if error.startswith("Traceback"):
        return error.replace("Traceback", f"Traceback {place}", 1)
    return error and f"{place}: {error}"


def _meet(ranks: Any, children: set[str]) -> None:
    barrier, pause = ranks.Ibarrier(), 0.0005
    while not barrier.Test():  # a plain barrier spins, on cores that a waiting rank 0 has lent
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    if strays := children - ranks.bcast(children):
        raise HpcflowError(f"{min(strays)} was created on rank {ranks.rank}, but only rank 0's children run.")


def _perform(visit: Visit) -> Outcome:
    pid = os.getpid()
    try:
        outcome = call_entry(visit) or SUCCESS
    except BaseException as error:
        outcome = outcome_of_error(error)
    if os.getpid() != pid:  # the task forked, and its child has come back here
        os._exit(0)
    _flush()
    return outcome


def _fail(folder: str, rank: int, outcome: Outcome) -> NoReturn:
    with contextlib.suppress(OSError):
        write_whole(f"{folder}/{channel.FAILURE}{rank}-{os.urandom(4).hex()}", [json.encode(outcome)])
    leave(1)


def leave(status: int) -> NoReturn:
    """Exit, whatever threads are left. A rank that fails takes the others along."""
    _flush()
    mpi = sys.modules.get("mpi4py.MPI")
    if status and mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # its notice would bury what the task printed
        mpi.COMM_WORLD.Abort(status)
    os._exit(status)


def _flush() -> None:
    with contextlib.suppress(ValueError, OSError):
        sys.stdout.flush()
        sys.stderr.flush()


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
