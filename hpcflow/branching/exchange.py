"""What an evaluation has for the engine, and what it awaits from it."""

from __future__ import annotations

from collections.abc import Iterable

from hpcflow.branching.cells import Cell, Cells
from hpcflow.branching.scopes import Scope, Stopped
from hpcflow.graph.model import Group
from hpcflow.graph.values import END, Delivered, Key, Value


class Exchange:
    def __init__(self, cells: Cells) -> None:
        self.groups: list[Group] = []  # to create, producers first
        self.questions: list[Key] = []  # to watch, once those groups exist
        self.unanswered = 0
        self._cells = cells
        self._answers: dict[Key, Cell[Delivered]] = {}

    def answer(self, key: Key, delivered: Delivered) -> None:
        self.unanswered -= 1
        self._cells.fill(self._answers[key], delivered)

    async def output(self, task: str, name: str) -> Value:
        return await self._value(task, self._ask((task, name)))

    async def success(self, tasks: Iterable[str]) -> None:
        for task, answer in [(task, self._ask((task, END))) for task in tasks]:
            await self._value(task, answer)

    async def end_of(self, scope: Scope) -> None:
        # The flow runs ahead of its last jumps, and has truly ended only once they have succeeded.
        await self.success(await scope.flow)

    def _ask(self, key: Key) -> Cell[Delivered]:
        if key not in self._answers:
            self._answers[key] = Cell()
            self.questions.append(key)
            self.unanswered += 1
        return self._answers[key]

    @staticmethod
    async def _value(task: str, answer: Cell[Delivered]) -> Value:
        delivered = await answer
        if not isinstance(delivered, Value):
            raise Stopped(task)
        return delivered
