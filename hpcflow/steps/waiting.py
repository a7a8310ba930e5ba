"""Waiting on purpose: for given promises, or for whichever is next."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, Generic, TypeVar

from hpcflow.graph.values import END, Key, Missing
from hpcflow.pytask.pickling import ATOMS, pack
from hpcflow.steps.execution import current, failure
from hpcflow.steps.fields import fields_of
from hpcflow.steps.promise import PROMISES, value_of
from hpcflow.steps.step import Step

T = TypeVar("T")


def wait(promised: T) -> T:
    """The plain value of a promise, or a copy of an object with plain values in place of its promises.

    A step, alone or in a list, tuple or dict, is returned once it has ended and its outputs are there.
    Raises StepFailed if that will never be.
    """
    return _plain(promised)  # type: ignore[no-any-return]


def _plain(obj: Any) -> Any:
    kind, execution = type(obj), current()
    if kind in PROMISES or kind in ATOMS:
        return value_of(obj)
    if kind is list or kind is tuple:
        execution.unwatched += [key for item in obj if issubclass(type(item), Step) for key in _keys_of(item)]
        return kind([_plain(item) for item in obj])
    if kind is dict:
        return dict(zip(_plain(list(obj)), _plain(list(obj.values())), strict=True))
    if issubclass(kind, Step):
        for value in execution.closure(_keys_of(obj)).values():
            if isinstance(value, Missing):
                raise failure(value)
        return obj
    return execution.load(pack(execution.root, obj))


def _keys_of(item: Any) -> list[Key]:
    """A step has finished once it has ended and its outputs have values, even those of its children."""
    if type(item) in PROMISES:
        return [item._key_]
    if isinstance(item, Step):
        return [(item.full_name_, name) for name in (END, *fields_of(type(item)).outputs)]
    raise TypeError(f"as_completed takes steps or their outputs, but got {type(item).__name__}.")


class as_completed(Generic[T]):
    """Gives back child steps, or their outputs, in the order in which they finish.

    The order is recorded, so a replay sees the same. More can be `add`ed during the loop. Up to
    `allow_failed` that fail are left out and do not fail the run; any more are given back, and raise
    StepFailed when they are read. Those that this step cancelled are left out.

    With `at_once`, `items` is read only as far as keeps so many under way. So a generator can choose
    each child in the light of the results so far.
    """

    def __init__(self, items: Iterable[T] = (), *, allow_failed: int = 0, at_once: int | None = None) -> None:
        if at_once is not None and at_once < 1:
            raise ValueError(f"at_once must be at least 1, but is {at_once}.")
        if isinstance(items, Mapping):
            raise TypeError("as_completed takes steps or their outputs, but got a dict. Give its .values().")
        self._execution = current()
        self._allowance = allow_failed
        self._awaited: dict[Key, list[tuple[int, list[Key], T]]] = {}  # by the value that each lacks
        self._finished: list[tuple[int, int, list[Key], T]] = []  # a heap
        self._added = self._taken = 0
        self._unread, self._at_once = iter(items), at_once
        self._noticed = len(self._execution.arrivals)
        self._in_step = True  # the head has answered since the last addition
        self._top_up()

    def _top_up(self) -> None:
        room = self._at_once and max(0, self._at_once - (self._added - self._taken))
        for item in islice(self._unread, room):
            self.add(item)

    def add(self, item: T) -> None:
        self._added += 1
        self._place(self._added, _keys_of(item), item)

    def _place(self, number: int, own: list[Key], item: T) -> None:
        """An output that holds promises has finished when the last of them has."""
        values = self._execution.ctx.values
        keys, seen = list(own), set(own)
        for key in keys:
            inner = getattr(values.get(key), "needs", ())
            keys += [other for other in inner if other not in seen]
            seen.update(inner)
        if lacking := [key for key in keys if key not in values]:
            self._awaited.setdefault(lacking[-1], []).append((number, own, item))
            self._execution.unwatched += lacking
            self._in_step = False
        else:
            heapq.heappush(self._finished, (max(values[key].order for key in keys), number, own, item))

    def __iter__(self) -> as_completed[T]:
        return self

    def __next__(self) -> T:
        execution = self._execution
        while True:
            self._top_up()
            for key in execution.arrivals[self._noticed :]:
                for waiting in self._awaited.pop(key, ()):
                    self._place(*waiting)
            self._noticed = len(execution.arrivals)
            if self._awaited and not (self._finished and self._in_step):
                # In a replay, one that was just added may have finished before any that are here.
                self._in_step = True
                execution.wait(self._finished[0][2] if self._finished else ())
            elif not self._finished:
                raise StopIteration
            else:
                _, _, keys, item = heapq.heappop(self._finished)
                self._taken += 1
                if not self._is_left_out(keys):
                    return item

    def _is_left_out(self, keys: list[Key]) -> bool:
        execution, name = self._execution, keys[0][0]
        if name in execution.cancelled:
            return True
        failed = execution.failures(keys) if self._allowance > 0 else []
        if failed:
            self._allowance -= 1
            execution.ctx.tolerate([name, *failed])
        return bool(failed)
