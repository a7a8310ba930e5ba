"""A sweep of MPI runs: the lowest energy of a particle in a quartic well, for several masses.

It needs mpi4py and an MPI library. Each run takes 4 ranks on 2 nodes, or 4 processes on a laptop:

    python mpi-sweep.py run
    python mpi-sweep.py run --backend slurm --masses '[0.5, 1, 2, 4, 8]'
"""

import math

from hpcflow import Automation, Input, Output, Resources, Step, gather


class GroundState(Step):
    """Tries Gaussian wave functions of many widths. Each rank takes a share of them."""

    resources = Resources(ranks=4, nodes=2, time="10m")
    mass = Input(float)
    energy = Output(float)

    def execute(self) -> None:
        widths = (0.001 * number for number in range(1 + self.comm.rank, 4000, self.comm.size))
        lowest = min(1 / (8 * self.mass * width**2) + 3 * width**4 for width in widths)
        self.energy = self.comm.reduce(lowest, min)  # what rank 0 assigns is the output
        if self.comm.rank == 0:
            print(f"Mass {self.mass} ran on {self.comm.size} ranks.")


class Main(Step):
    masses = Input(list[float], default=[0.5, 1.0, 2.0, 4.0])

    def execute(self) -> None:
        energies = gather({mass: GroundState(f"mass{mass}", mass=mass).energy for mass in self.masses})
        for mass, energy in energies.items():
            print(
                f"mass {mass:<5} energy {energy:.4f}   times mass^(2/3): {energy * math.pow(mass, 2 / 3):.4f}"
            )


if __name__ == "__main__":
    Automation(Main).run()
