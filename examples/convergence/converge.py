"""Finds the bond length of a molecule by scanning ever closer around the lowest energy.

Each scan is the FlowIR package in sweep/, which runs its points in parallel:

    python converge.py run --tolerance 0.001
"""

import csv

from hpcflow import Automation, File, Input, Output, Package, Step, publish


class Sweep(Package):
    package = "sweep"
    low = Input(float)  # variables of the package
    high = Input(float)
    points = Input(int)
    curve = Output(File, name="Curve")  # its key-output


class Bracket(Step):
    """The lowest point of a curve, and its two neighbours."""

    curve = Input(File)
    lengths = Output(tuple[float, float, float])

    def execute(self) -> None:
        with open(self.curve) as file:
            rows = sorted((float(row["length"]), float(row["energy"])) for row in csv.DictReader(file))
        lowest = min(range(len(rows)), key=lambda at: rows[at][1])
        if lowest in (0, len(rows) - 1):
            raise ValueError(f"The energy is lowest at the edge, {rows[lowest][0]} Å. Widen the range.")
        self.lengths = rows[lowest - 1][0], rows[lowest][0], rows[lowest + 1][0]


class Main(Step):
    """Find the bond length of H2."""

    low = Input(float, default=0.4, description="The shortest length to try, in Å.")
    high = Input(float, default=2.0, description="The longest.")
    points = Input(int, default=9, description="How many to try in each scan.")
    tolerance = Input(float, default=0.001, description="Stop when the length is known this well.")

    def execute(self) -> None:
        low, high = self.low, self.high
        for scan in range(1, 21):
            sweep = Sweep(f"scan{scan}", low=low, high=high, points=self.points)
            low, best, high = Bracket(f"bracket{scan}", curve=sweep.curve).lengths  # waits here
            publish({f"scan{scan}.csv": sweep.curve}, "results")
            print(f"Scan {scan}: between {low:.4f} and {high:.4f} Å")
            if (high - low) / 2 < self.tolerance:
                print(f"The bond length is {best:.3f} Å.")
                return
        raise RuntimeError("No convergence in 20 scans.")


if __name__ == "__main__":
    Automation(Main).run()
