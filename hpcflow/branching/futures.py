"""Coroutines that wait for each other, with no threads and no growth of the stack."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Future(Generic[T]):
    """A result to await: a value, or an exception that is raised in each waiter."""

    __slots__ = ("awaits", "error", "label", "ready", "value", "waiters", "work")
    value: T

    def __init__(self, label: str = "", work: Coroutine[Any, Any, T] | None = None) -> None:
        self.label = label  # names it in a cycle
        self.work = work
        self.ready = False
        self.error: Exception | None = None
        self.awaits: Future[Any] | None = None
        self.waiters: list[Future[Any]] = []

    def __await__(self) -> Generator[Future[T], None, T]:
        if not self.ready:
            yield self
        if self.error:
            raise self.error.with_traceback(None)
        return self.value


class CoroutineLoop:
    """Runs coroutines until each has ended, or waits for a future that only the caller can set."""

    def __init__(self, caught: tuple[type[Exception], ...]) -> None:
        self._caught = caught  # the exceptions that become results; any other leaves `step`
        self._runnable: list[tuple[Future[Any], Exception | None]] = []
        self._woken: list[tuple[Future[Any], Exception | None]] = []
        self._unfinished: dict[Future[Any], None] = {}

    def start(self, work: Coroutine[Any, Any, T], label: str = "") -> Future[T]:
        """Schedule a coroutine, and return the future of its result."""
        future = Future(label, work)
        self._unfinished[future] = None
        self._woken.append((future, None))
        return future

    def set_result(self, future: Future[T], value: T) -> None:
        future.value = value
        future.ready, future.awaits = True, None
        self._woken += [(waiter, None) for waiter in future.waiters]
        future.waiters.clear()

    def step(self) -> bool:
        """Advance one coroutine, if any can go on."""
        # Depth first, so that endless nesting meets its limit before it has grown wide.
        self._runnable += reversed(self._woken)
        self._woken.clear()
        if not self._runnable:
            return False
        future, thrown = self._runnable.pop()
        assert future.work
        try:
            future.awaits = awaited = future.work.throw(thrown) if thrown else future.work.send(None)
        except StopIteration as end:
            self._finish(future, end.value)
        except self._caught as error:
            future.error = error
            self._finish(future, None)
        else:
            awaited.waiters.append(future)
        return True

    def _finish(self, future: Future[Any], value: object) -> None:
        future.work = None
        del self._unfinished[future]
        self.set_result(future, value)

    def break_cycles(self, error_for: Callable[[list[str]], Exception]) -> bool:
        """Raise an error in each labelled coroutine that waits for itself. Call it when none can go on."""
        walked_from: dict[Future[Any], Future[Any]] = {}
        for start in self._unfinished:
            path: list[Future[Any]] = []
            future: Future[Any] | None = start
            while future and future not in walked_from:
                walked_from[future] = start
                path.append(future)
                future = future.awaits
            if future and path and walked_from[future] is start:
                cycle = [member for member in path[path.index(future) :] if member.label]
                labels = [member.label for member in cycle]
                for at, member in enumerate(cycle):
                    assert member.awaits
                    member.awaits.waiters.remove(member)
                    self._woken.append((member, error_for(labels[at:] + labels[:at])))
        return bool(self._woken)

    def close(self) -> None:
        for future in self._unfinished:
            assert future.work
            future.work.close()
