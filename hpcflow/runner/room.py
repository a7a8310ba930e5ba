"""A runner's cores, memory and GPUs."""

from __future__ import annotations

from hpcflow.runner.wire import Slot


class Room:
    def __init__(self, cores: int, memory: int, gpus: list[str]) -> None:
        self.cores, self.memory, self.gpus = list(range(cores)), memory, gpus

    def fits(self, cores: int, memory: int, gpus: int) -> bool:
        return cores <= len(self.cores) and memory <= self.memory and gpus <= len(self.gpus)

    def take(self, cores: int, memory: int, gpus: int) -> Slot:
        slot = Slot(tuple(self.cores[:cores]), memory, tuple(self.gpus[:gpus]))
        del self.cores[:cores], self.gpus[:gpus]
        self.memory -= memory
        return slot

    def retake(self, slot: Slot) -> Slot | None:
        """Room for a task that had lent its slot. Any cores will do, but it knows its GPUs by name."""
        if not (self.fits(len(slot.cores), slot.memory, 0) and all(gpu in self.gpus for gpu in slot.gpus)):
            return None
        self.gpus.sort(key=lambda gpu: gpu not in slot.gpus)
        return self.take(len(slot.cores), slot.memory, len(slot.gpus))

    def give_back(self, slot: Slot) -> None:
        self.cores = sorted([*self.cores, *slot.cores])
        self.gpus += slot.gpus
        self.memory += slot.memory
