"""Finding parcels and claiming them."""

from __future__ import annotations

import os

from hpcflow.instance.layout import Layout
from hpcflow.instance.messages import ParcelName


class Claims:
    def __init__(self, layout: Layout, pool: str, runner: str, epoch: int) -> None:
        self._folder, self._prefix, self._runner = layout.parcels, f"{pool}-", runner
        self.epoch = epoch  # the latest head's

    def on_offer(self) -> list[ParcelName]:
        """Deep and large work first, and otherwise in an order of this runner's own."""
        names = (
            name for name in os.listdir(self._folder) if name.startswith(self._prefix) and "." not in name
        )
        labels = [ParcelName.parse(name) for name in names]
        self.epoch = max([self.epoch, *(label.epoch for label in labels)])
        return sorted(
            (label for label in labels if label.epoch == self.epoch),
            key=lambda label: (-label.depth, -label.gpus, -label.cores, hash((self._runner, label.number))),
        )

    def claim(self, label: ParcelName) -> bytes | None:
        # Within one folder: across folders, Lustre may take a global lock.
        offered = f"{self._folder}/{label}"
        mine = f"{offered}.{self._runner}"
        try:  # noqa: SIM105
            os.rename(offered, mine)
        except OSError:
            pass  # NFS can report failure for a rename that happened, so look all the same
        try:
            with open(mine, "rb", buffering=0) as file:
                return file.read()
        except FileNotFoundError:
            return None
