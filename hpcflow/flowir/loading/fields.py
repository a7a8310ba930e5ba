"""The fields of a component, by their dotted names, and the type of each."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection

from hpcflow.flowir.loading.findings import Located
from hpcflow.flowir.loading.shapes import Shapes, at
from hpcflow.flowir.recipe import EXIT_REASONS
from hpcflow.util.errors import did_you_mean
from hpcflow.util.units import GIB, MIB
from hpcflow.yaml.source import Map

Fields = dict[str, Located]


def number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)) and value >= 0:
            return value
    except ValueError:
        pass
    raise ValueError("Write a number that is not negative.")


def whole(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (match := re.fullmatch(r"\s*([-+]?\d{1,18})(\.0*)?\s*", text)) or int(match[1]) < least:
            raise ValueError(f"Write a whole number, {least} or more.")
        return int(match[1])

    return convert


def flag(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("Write true or false.")
    return word in ("true", "yes", "on", "1")


def one_of(*choices: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if text not in choices:
            raise ValueError(did_you_mean(text, choices, f"Choose from {', '.join(choices)}."))
        return text

    return convert


def _memory(text: str) -> int:
    if not (match := re.fullmatch(r"\s*(\d{1,18})\s*(Mi|Gi)?\s*", text)):
        raise ValueError("Write bytes, or a whole number with Mi or Gi, like 512Mi.")
    return int(match[1]) * {None: 1, "Mi": MIB, "Gi": GIB}[match[2]]


def _minutes(text: str) -> float:
    try:
        return number(text)
    except ValueError:
        raise ValueError("Write a number of minutes, like 90.") from None


def _backend(text: str) -> str:
    if text in ("slurm", "dask", "fork"):
        raise ValueError(f"Remove it, and choose where tasks run with --backend {text} or a site file.")
    return one_of("local", "lsf", "kubernetes", "docker", "simulator")(text)


def _interpreter(text: str) -> str:
    if text in ("javascript", "cwl", "cwlcmdline"):
        raise ValueError("It is part of ST4SD itself. Name a program in command.executable instead.")
    return one_of("bash")(text)


def _file_name(text: str) -> str:
    if "/" in text:
        raise ValueError("Write the plain name of a file in hooks/.")
    return text


def _restart_reason(text: str) -> str:
    return one_of(*(reason for reason in EXIT_REASONS if reason not in ("Killed", "Cancelled")))(text)


TYPES: dict[str, Callable[[str], object]] = {
    "references": str,
    "command.executable": str,
    "command.arguments": str,
    "command.environment": str,
    "command.interpreter": _interpreter,
    "command.expandArguments": one_of("double-quote", "none"),
    "command.resolvePath": flag,
    "workflowAttributes.replicate": whole(0),
    "workflowAttributes.aggregate": flag,
    "workflowAttributes.repeatInterval": number,
    "workflowAttributes.repeatRetries": whole(0),
    "workflowAttributes.isRepeat": flag,
    "workflowAttributes.shutdownOn": one_of(*EXIT_REASONS),
    "workflowAttributes.restartHookOn": _restart_reason,
    "workflowAttributes.restartHookFile": _file_name,
    "workflowAttributes.maxRestarts": whole(-1),
    "resourceRequest.numberProcesses": whole(1),
    "resourceRequest.ranksPerNode": whole(1),
    "resourceRequest.numberThreads": number,
    "resourceRequest.threadsPerCore": whole(1),
    "resourceRequest.memory": _memory,
    "resourceRequest.gpus": whole(0),
    "resourceManager.config.backend": _backend,
    "resourceManager.config.walltime": _minutes,
    "resourceManager.lsf.dockerImage": str,
    "resourceManager.kubernetes.image": str,
    "resourceManager.docker.image": str,
}
LISTS = ("references", "workflowAttributes.shutdownOn", "workflowAttributes.restartHookOn")
IGNORED = dict.fromkeys(
    f"{section}.{key}"
    for section, keys in {
        "workflowAttributes": "isMigratable isMigrated",
        "workflowAttributes.memoization": "embeddingFunction",
        "workflowAttributes.memoization.disable": "strong fuzzy",
        "workflowAttributes.optimizer": "disable exploitChance exploitTarget exploitTargetLow "
        "exploitTargetHigh",
        "resourceManager.lsf": "queue statusRequestInterval reservation resourceString dockerProfileApp "
        "dockerOptions",
        "resourceManager.kubernetes": "namespace image-pull-secret host api-key-var cpuUnitsPerCore "
        "gracePeriod qos podSpec",
        "resourceManager.docker": "imagePullPolicy platform",
        "executors": "pre post main",
    }.items()
    for key in keys.split()
)


def _keys_by_section() -> dict[str, dict[str, None]]:
    sections: dict[str, dict[str, None]] = {}
    for name in (*TYPES, *IGNORED):
        while name:
            name, _, key = name.rpartition(".")
            sections.setdefault(name, {})[key] = None
    return sections


_SECTIONS = _keys_by_section()


def _check_executor(shapes: Shapes, item: Located, field: str) -> None:
    allowed = {"executors.pre": "lsf-dm-in", "executors.post": "lsf-dm-out"}.get(field)
    if (name := shapes.text(shapes.mapping(item, field, ("name", "payload")), "name")) != allowed:
        fix = f"The only one there is {allowed}." if allowed else "Remove it."
        shapes.findings.error(item.where, f"{field} cannot hold the executor {name!r}.", fix)


def read_fields(
    shapes: Shapes, item: Located, what: str, others: Collection[str] = (), environment: Located | None = None
) -> tuple[Fields, Map]:
    """The fields that a mapping sets, and the mapping. It may also have the keys `others`.

    `environment` stands for command.environment, which DSL may give as a mapping.
    """
    top = shapes.mapping(item, what, (*others, *_SECTIONS[""]))
    fields: Fields = {}
    pending = [("", top)]
    for prefix, section in pending:
        for key, value in section.items():
            name = f"{prefix}{key}"
            if value is None:
                continue
            if environment and name == "command.environment":
                fields[name] = environment
            elif name in LISTS:
                fields[name] = Located(shapes.texts(at(section, key), name), section.where(key))
            elif name in TYPES:
                fields[name] = shapes.scalar(at(section, key), name)
            elif name in IGNORED:
                fields[name] = at(section, key)
                for executor in shapes.items(fields[name], name) if prefix == "executors." else ():
                    _check_executor(shapes, executor, name)
            elif name in _SECTIONS:
                pending.append((f"{name}.", shapes.mapping(at(section, key), name, _SECTIONS[name])))
    return fields, top
