"""A Site as the text of a site file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, get_args, get_origin

import msgspec
import yaml

from hpcflow.site.model import NOT_IN_FILES, Site
from hpcflow.util.units import GIB, MIB

_EXPLAINED = {
    "limits": "A limit that is missing here is learnt from the scheduler's refusals.",
    "partitions": "A task goes to the first that can hold it. One that is not automatic must be named.",
}
_SUGGESTED = {
    "account": ("The project to charge.", "account: {account}"),
    "qos": ("", "qos: normal"),
    "python": (
        "The Python on nodes, if they cannot run the one that runs hpcflow.",
        "python: /PATH/bin/python",
    ),
    "setup": ("Shell lines that every job runs first.", "setup:\n  - module load gcc"),
    "sbatch": (
        "Options of sbatch to add, omit or rename.",
        "sbatch:\n  mail-type: FAIL\n  mem: false\n  gres: {{rename: gpus-per-node}}",
    ),
    "profiles": (
        "Settings that a task can ask for by name.",
        "profiles:\n  big: {{partition: {partition}, constraint: bigmem}}",
    ),
    "tasks": ("What tasks get, by a pattern of their names.", 'tasks:\n  "Assemble*": {{cpus: 8, time: 4h}}'),
    "timing": ("How often to ask the scheduler about jobs.", "timing:\n  poll: 60s"),
}


def site_text(site: Site) -> str:
    """What the site states, as a file that reads back to the same site."""
    return "".join(_dump({key: value}) for key, value in _stated(site))


def commented_text(site: Site, pyslurm_fits: bool) -> str:
    """A first site file: what the cluster said, and then the usual additions as comments."""
    contact, stated = site.contact, dict(_stated(site))
    parts = [
        f"# The cluster {contact.cluster}, as its Slurm {contact.version} describes it.\n"
        "# Every key is optional: what you remove is asked of the cluster at each run.\n"
    ]
    for key, value in stated.items():
        parts.append((f"\n# {_EXPLAINED[key]}\n" if key in _EXPLAINED else "") + _dump({key: value}))
    names = {
        "account": " or ".join(contact.accounts) or "NAME",
        "partition": next(iter(site.partitions), "NAME"),
    }
    suggested = {key: pair for key, pair in _SUGGESTED.items() if key not in stated}
    if pyslurm_fits:
        why = "The pyslurm here matches this cluster. It bypasses any wrapper around sbatch."
        suggested["slurm"] = (why, "slurm:\n  interface: pyslurm")
    for why, example in suggested.values():
        lines = [why] * bool(why) + example.format(**names).splitlines()
        parts.append("\n" * bool(why) + "".join(f"# {line}\n" for line in lines))
    return "".join(parts)


def _dump(data: dict[str, Any]) -> str:
    [value] = data.values()
    nested = isinstance(value, dict) and any(isinstance(item, (dict, list)) for item in value.values())
    style = None if nested else False
    return yaml.safe_dump(data, sort_keys=False, default_flow_style=style, allow_unicode=True, width=110)


def _stated(struct: msgspec.Struct) -> Iterator[tuple[str, Any]]:
    for field in msgspec.structs.fields(struct):
        value = getattr(struct, field.name)
        default = field.default_factory() if callable(field.default_factory) else field.default
        # A file's other keys can imply a backend, so it is always stated.
        if (value != default or field.name == "backend") and field.name not in NOT_IN_FILES:
            yield field.name, _plain(value, field.type)


def _plain(value: object, kind: Any = None) -> Any:
    if isinstance(value, msgspec.Struct):
        return dict(_stated(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [_plain(item) for item in value]
    if get_origin(kind) is Annotated and isinstance(value, (int, float)):
        return _size(value) if get_args(kind)[1] == "megabytes" else _time(value)
    return value


def _size(size: float) -> str:
    return f"{size / GIB:.0f}G" if size % GIB == 0 else f"{size / MIB:.12g}M"


def _time(seconds: float) -> str:
    unit, scale = next((pair for pair in (("h", 3600), ("m", 60)) if seconds % pair[1] == 0), ("s", 1))
    return f"{seconds / scale:.12g}{unit}"
