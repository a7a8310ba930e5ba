"""Coroutines that wait for each other, with no threads and no growth of the stack."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Cell(Generic[T]):
    """A result to await: a value, or an exception that is raised in whoever waits."""

    __slots__ = ("awaits", "error", "label", "ready", "value", "waiters", "work")
    value: T

    def __init__(self, label: str = "", work: Coroutine[Any, Any, T] | None = None) -> None:
        self.label = label  # names it in a cycle
        self.work = work
        self.ready = False
        self.error: Exception | None = None
        self.awaits: Cell[Any] | None = None
        self.waiters: list[Cell[Any]] = []

    def __await__(self) -> Generator[Cell[T], None, T]:
        if not self.ready:
            yield self
        if self.error:
            raise self.error.with_traceback(None)
        return self.value


class Cells:
    """Runs coroutines until each has ended or waits for a cell that only the caller can fill."""

    def __init__(self, passed_on: tuple[type[Exception], ...]) -> None:
        self._passed_on = passed_on  # the exceptions that are results; any other leaves `run`
        self._runnable: list[tuple[Cell[Any], Exception | None]] = []
        self._woken: list[tuple[Cell[Any], Exception | None]] = []
        self._unfinished: dict[Cell[Any], None] = {}

    def start(self, work: Coroutine[Any, Any, T], label: str = "") -> Cell[T]:
        cell = Cell(label, work)
        self._unfinished[cell] = None
        self._woken.append((cell, None))
        return cell

    def fill(self, cell: Cell[T], value: T) -> None:
        cell.value = value
        cell.ready, cell.awaits = True, None
        self._woken += [(waiter, None) for waiter in cell.waiters]
        cell.waiters.clear()

    def step(self) -> bool:
        """Advance one coroutine, if any can go on."""
        # Depth first, so that endless nesting meets its limit before it has grown wide.
        self._runnable += reversed(self._woken)
        self._woken.clear()
        if not self._runnable:
            return False
        cell, thrown = self._runnable.pop()
        assert cell.work
        try:
            cell.awaits = awaited = cell.work.throw(thrown) if thrown else cell.work.send(None)
        except StopIteration as end:
            self._finish(cell, end.value)
        except self._passed_on as error:
            cell.error = error
            self._finish(cell, None)
        else:
            awaited.waiters.append(cell)
        return True

    def _finish(self, cell: Cell[Any], value: object) -> None:
        cell.work = None
        del self._unfinished[cell]
        self.fill(cell, value)

    def break_cycles(self, error_for: Callable[[list[str]], Exception]) -> bool:
        """Raise an error in each labelled coroutine that waits for itself. Call it when none can go on."""
        walked_from: dict[Cell[Any], Cell[Any]] = {}
        for start in self._unfinished:
            path: list[Cell[Any]] = []
            cell: Cell[Any] | None = start
            while cell and cell not in walked_from:
                walked_from[cell] = start
                path.append(cell)
                cell = cell.awaits
            if cell and path and walked_from[cell] is start:
                cycle = [member for member in path[path.index(cell) :] if member.label]
                labels = [member.label for member in cycle]
                for at, member in enumerate(cycle):
                    assert member.awaits
                    member.awaits.waiters.remove(member)
                    self._woken.append((member, error_for(labels[at:] + labels[:at])))
        return bool(self._woken)

    def close(self) -> None:
        for cell in self._unfinished:
            assert cell.work
            cell.work.close()
