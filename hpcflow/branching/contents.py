"""Listing the tasks within workflows and generators, once every control flow in them has ended."""

from __future__ import annotations

from collections.abc import Iterable

from hpcflow.branching.cells import Cell, Cells
from hpcflow.branching.exchange import Exchange
from hpcflow.branching.members import INIT
from hpcflow.branching.scopes import Contents, Fan, Place, Scope
from hpcflow.branching.terms import Term


class Lister:
    def __init__(self, cells: Cells, exchange: Exchange) -> None:
        self._cells = cells
        self._exchange = exchange

    async def contents(self, places: Iterable[Place | Cell[Place]]) -> Contents:
        found = Contents([], [])
        parts: list[Cell[Contents]] = []  # all are started first, so that their questions go out together
        for each in places:
            place = await each if isinstance(each, Cell) else each
            if isinstance(place, Term):
                found.tasks.append(place.task)
            elif isinstance(place, Fan):
                parts.append(self._cells.start(self._of_fan(place)))
            else:
                place.contents = place.contents or self._cells.start(self._of_scope(place))
                parts.append(place.contents)
        for part in parts:
            inner = await part
            found.tasks.extend(inner.tasks)
            found.machinery.extend(inner.machinery)
        return found

    async def _of_scope(self, scope: Scope) -> Contents:
        await self._exchange.end_of(scope)
        return await self.contents([cell for visit in scope.visits for cell in visit.members.values()])

    async def _of_fan(self, fan: Fan) -> Contents:
        yielded = await fan.contents
        results = [(await result).task for result in fan.results.values()]
        return Contents(yielded.tasks, [f"{fan.name}/{INIT}", *results, *yielded.machinery])
