"""A run's key-outputs and status, in the files that ST4SD's tools read."""

from __future__ import annotations

import os
import time
from contextlib import suppress

import msgspec

from hpcflow.flowir.summary import STAGE_WATCH, KeyOutput, Summary, loop_lengths
from hpcflow.graph.front_end import RunProgress
from hpcflow.graph.model import TaskState
from hpcflow.graph.values import END, Value
from hpcflow.instance.files import write_whole

MOST_SHOWN = 200  # bytes of a key-output that are printed


def made_outputs(root: str, summary: Summary, progress: RunProgress | None) -> list[tuple[KeyOutput, str]]:
    """The key-outputs that exist, with their paths in the instance. Half-written ones are left out."""
    lengths, made = loop_lengths(root), []
    for output in summary.outputs:
        reference = output.reference
        if reference.loop and reference.loop not in lengths:
            continue
        if progress and reference.producer:
            *_, group = msgspec.structs.replace(reference, each=False).producers(0, None, lengths)
            ended = progress.value((reference.loop, END)) if reference.loop else True
            if not ended or progress.states_of(group.name)[output.replica or 0] not in (
                TaskState.DONE,
                TaskState.SKIPPED,
            ):
                continue
        if os.path.exists(os.path.join(root, path := output.path(root, lengths))):
            made.append((output, path))
    return made


def write_outputs(root: str, made: list[tuple[KeyOutput, str]]) -> None:
    records = {
        output.name: {
            "filename": os.path.basename(path),
            "filepath": path,
            "description": output.description,
            "type": output.type,
            "creationtime": str(os.path.getmtime(os.path.join(root, path))),
            "version": "1",
            "production": "yes",
            "final": "yes",
        }
        for output, path in made
    }
    sections = (
        f"[{name}]\n"
        + "".join(
            f"{key.replace('time', 'Time')}={' '.join(value.splitlines())}\n" for key, value in record.items()
        )
        + "\n"
        for name, record in records.items()
    )
    _update(f"{root}/output/output.json", msgspec.json.format(msgspec.json.encode(records)) + b"\n")
    _update(f"{root}/output/output.txt", "".join(sections).encode())


def _update(path: str, content: bytes) -> None:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read() == content:
            return
    write_whole(path, [content])


def write_status(root: str, summary: Summary, progress: RunProgress, failure: str | None) -> None:
    """`failure` is None while the run goes on, and empty if it has succeeded."""
    tasks, ended = [0] * len(summary.stage_weights), [0] * len(summary.stage_weights)
    for group in progress.specs():
        if not group.hidden:
            stage, states = (
                int(group.name.partition(".")[0].removeprefix("stage")),
                progress.states_of(group.name),
            )
            tasks[stage] += len(states)
            ended[stage] += states.count(TaskState.DONE) + states.count(TaskState.SKIPPED)
    shares = [1.0 if failure == "" else done / (count or 1) for done, count in zip(ended, tasks, strict=True)]
    current = next((stage for stage, share in enumerate(shares) if share < 1), len(shares) - 1)
    weights = summary.stage_weights if any(summary.stage_weights) else [1.0] * len(shares)
    total = sum(share * weight for share, weight in zip(shares, weights, strict=True)) / sum(weights)
    now = _time(time.time())
    status = {
        "completed-on": "N/A" if failure is None else now,
        "cost": 0,
        "created-on": _time(summary.created),
        "current-stage": f"stage{current}",
        "exit-status": "N/A" if failure is None else "Failed" if failure else "Success",
        "experiment-state": "running" if failure is None else "finished",
        "stage-progress": round(shares[current], 4),
        "stage-state": "running" if failure is None else "failed" if failure else "finished",
        "stages": [f"stage{stage}" for stage in range(len(shares))],
        "total-progress": round(total, 4),
        "updated": now,
        "updated-on": now,
    } | ({"error-description": " ".join(failure.split())} if failure else {})
    write_whole(f"{root}/output/status.txt", [f"{key}={value}\n".encode() for key, value in status.items()])


def _time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds)) + f".{int(seconds % 1 * 1e6):06}"


def why_it_failed(progress: RunProgress) -> str:
    for group in progress.specs():
        if (replica := progress.states_of(group.name).find(TaskState.FAILED)) >= 0:
            return f"{group.task_name(replica)} failed"
    return "the run was stopped"


def has_a_result(summary: Summary, progress: RunProgress) -> bool:
    """ST4SD's rule: a component of the last stage that has no consumers must have finished."""
    stopped_by_hook = progress.value((STAGE_WATCH.name, f"stage{len(summary.stage_weights) - 1}"))
    return isinstance(stopped_by_hook, Value) or any(
        TaskState.DONE in progress.states_of(name) for name in summary.leaves
    )


def shown_output(root: str, name: str, path: str) -> str:
    """A key-output's place, after its text if that is one short line."""
    path = os.path.join(root, path)
    with suppress(OSError):
        path = path.removeprefix(os.getcwd() + "/")
    with suppress(OSError, UnicodeError):
        if os.path.isfile(path) and os.path.getsize(path) <= MOST_SHOWN:
            with open(path, encoding="utf-8") as file:
                text = file.read().strip()
            if text and text.expandtabs().isprintable():
                return f"{name} = {text}  ({path})"
    return f"{name}: {path}"
