"""Slurm's keys in a site file: `slurm`, and `sbatch` at the top and in each partition and profile."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Struct

from hpcflow.site.backend_keys import BackendKeys
from hpcflow.site.model import PLACEHOLDER
from hpcflow.util.errors import Problem, did_you_mean

if TYPE_CHECKING:
    from hpcflow.yaml.typed import Keys, TypedReader

PLACEHOLDERS = (
    *("cpus", "memory", "memory_per_cpu"),
    *("gpus", "gpu_type", "total_gpus"),
    *("nodes", "ranks", "minutes"),
)
# Finding, following and explaining jobs depends on these.
_RESERVED = ("job-name", "output", "error", "parsable", "wait", "wrap", "test-only", "quiet")
_SET_BY_KEYS = {"array": "limits.array_size", "time": "a partition's min_time, default_time and max_time"}


class Renamed(Struct, frozen=True):
    """An option that is passed under another name."""

    rename: str


def _read_options(reader: TypedReader, value: object, keys: Keys, where: str) -> dict[str, Any]:
    """Read an `sbatch` section. A name may have the dashes of the command line."""
    source, options = reader.mapping((value, where), ".".join(keys), example="mail-type: FAIL"), {}
    for key, item in source.items():
        name, where = str(key).removeprefix("--"), source.where(key)
        if item is None:
            fix = "Give it a value, or `true` for a bare flag, or `false` to omit it."
            reader.report(where, f"the sbatch option {name!r} has no value.", fix)
            continue
        kind = Renamed if isinstance(item, dict) else bool if isinstance(item, bool) else str
        options[name] = setting = reader.read(kind, item, (*keys, name), where)
        if isinstance(setting, dict):
            setting["rename"] = (setting.get("rename") or "").removeprefix("--")
            setting = Renamed(setting["rename"])
        if setting is not None and (problem := _check_option(name, setting)):
            reader.report(where, problem.cause, problem.fix)
    return options


def _check_option(name: str, setting: str | bool | Renamed) -> Problem | None:
    for word in (name, setting.rename) if isinstance(setting, Renamed) else (name,):
        if not re.fullmatch(r"[a-z][\w-]+", word):
            fix = "Use the long name, as in `account: NAME` for -A."
            return Problem(f"{word!r} is not the long name of an sbatch option.", fix)
        if word in _RESERVED:
            return Problem(f"hpcflow needs control of sbatch's --{word}.", "Remove this line.")
    if name in _SET_BY_KEYS and (setting is True or isinstance(setting, str)):
        return Problem(f"hpcflow works out --{name} for each job.", f"Steer it with {_SET_BY_KEYS[name]}.")
    for word in PLACEHOLDER.findall(setting) if isinstance(setting, str) else ():
        if word not in PLACEHOLDERS:
            fix = did_you_mean(word, PLACEHOLDERS, f"Choose one of: {', '.join(PLACEHOLDERS)}.")
            return Problem(f"there is no placeholder {{{word}}}.", fix)
    return None


class SlurmSettings(Struct, frozen=True, kw_only=True):
    """The `slurm` section."""

    interface: Literal["commands", "pyslurm"] = "commands"
    keep_variables: tuple[str, ...] = ()  # patterns of SLURM_* and SBATCH_* names to pass on


class SlurmPartitionKeys(Struct, frozen=True, kw_only=True):
    # By long name. True adds a bare flag, and False omits an option.
    sbatch: Annotated[dict[str, str | bool | Renamed], _read_options] = {}


class SlurmKeys(SlurmPartitionKeys, frozen=True, kw_only=True):
    slurm: SlurmSettings = SlurmSettings()


KEYS = BackendKeys(
    site=SlurmKeys,
    partition=SlurmPartitionKeys,
    implied_by=("account", "qos", "partition", "partitions", "profiles"),
)
