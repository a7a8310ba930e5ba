"""The types of times and sizes in a site file. Each says what a bare number counts."""

from typing import Annotated

Seconds = Annotated[float, "seconds"]
JobTime = Annotated[float, "minutes"]  # as in Slurm
Size = Annotated[int, "megabytes"]  # as in Slurm
