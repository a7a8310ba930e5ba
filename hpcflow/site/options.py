"""What a site file may say about sbatch's options."""

from __future__ import annotations

import re

from hpcflow.site.model import Renamed
from hpcflow.util.errors import Problem, did_you_mean

PLACEHOLDER = re.compile(r"\{(\w+)\}")
PLACEHOLDERS = (
    "cpus",
    "memory",
    "memory_per_cpu",
    "gpus",
    "gpu_type",
    "total_gpus",
    "nodes",
    "ranks",
    "minutes",
)
# Finding, following and explaining jobs depends on these.
_OURS = ("job-name", "output", "error", "parsable", "wait", "wrap", "test-only", "quiet")
_SET_BY_KEYS = {"array": "limits.array_size", "time": "a partition's min_time, default_time and max_time"}


def check_option(name: str, setting: str | bool | Renamed) -> Problem | None:
    for word in (name, setting.rename) if isinstance(setting, Renamed) else (name,):
        if not re.fullmatch(r"[a-z][\w-]+", word):
            fix = "Use the long name, as in `account: NAME` for -A."
            return Problem(f"{word!r} is not the long name of an sbatch option.", fix)
        if word in _OURS:
            return Problem(f"hpcflow needs control of sbatch's --{word}.", "Remove this line.")
    if name in _SET_BY_KEYS and (setting is True or isinstance(setting, str)):
        return Problem(f"hpcflow works out --{name} for each job.", f"Steer it with {_SET_BY_KEYS[name]}.")
    for word in PLACEHOLDER.findall(setting) if isinstance(setting, str) else ():
        if word not in PLACEHOLDERS:
            fix = did_you_mean(word, PLACEHOLDERS, f"Choose one of: {', '.join(PLACEHOLDERS)}.")
            return Problem(f"there is no placeholder {{{word}}}.", fix)
    return None
