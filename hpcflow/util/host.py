"""What this host offers to tasks."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


class Machine(NamedTuple):
    cores: int
    memory: int
    gpus: int


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def visible_gpus(environ: Mapping[str, str]) -> list[str]:
    return next((environ[name].split(",") for name in GPU_VARIABLES if environ.get(name)), [])


def this_machine(environ: Mapping[str, str]) -> Machine:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    gpus = visible_gpus(environ) or [
        name for name in os.listdir("/dev") if name.removeprefix("nvidia").isdigit()
    ]
    return Machine(len(usable_cores()), memory, len(gpus))
