"""The functions that the engine calls: see `FrontEnd` in graph/front_end.py."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec

from hpcflow.flowir import results
from hpcflow.flowir.groups import TaskPayload
from hpcflow.flowir.model import counters_of, planned_arguments
from hpcflow.flowir.results import read_summary, take_notes
from hpcflow.graph.front_end import Conclusion, Request, RunProgress
from hpcflow.graph.model import Group

if TYPE_CHECKING:
    from hpcflow.flowir.load.package import LoadedPackage

MAX_NOTES = 10


def load(request: Request) -> LoadedPackage:
    from hpcflow.flowir.load.package import LoadedPackage

    return LoadedPackage(request)


def observe(root: str, progress: RunProgress) -> None:
    """Keep the files in output/ up to date during the run."""
    summary = read_summary(root)
    results.write_outputs(root, results.made_outputs(root, summary, progress))
    results.write_status(root, summary, progress, None)


def conclude(root: str, progress: RunProgress, succeeded: bool) -> Conclusion:
    """Write the files in output/ for the last time, and report the key-outputs and the tasks' notes."""
    summary = read_summary(root)
    made = results.made_outputs(root, summary, progress)
    error = ""
    if succeeded and not results.has_a_result(summary, progress):
        leaves = ", ".join(summary.leaves[:5]) or "every component of the last stage has a consumer"
        error = f"the run has no result: none of its last components finished ({leaves})."
    results.write_outputs(root, made)
    results.write_status(root, summary, progress, error if succeeded else results.why_it_failed(progress))
    notes = take_notes(root)
    if len(notes) > MAX_NOTES:
        notes[MAX_NOTES:] = [f"and {len(notes) - MAX_NOTES:,} more like these."]
    if succeeded:
        names = {output.name for output, _ in made}
        notes += (
            f"the key-output {each.name} was not made." for each in summary.outputs if each.name not in names
        )
    lines = [results.shown_output(root, output.name, path) for output, path in made]
    if succeeded and os.path.exists(f"{root}/output/properties.csv"):
        lines.append(results.shown_output(root, "properties", "output/properties.csv"))
    return Conclusion("\n".join(lines), error, notes)


def key_outputs(root: str) -> dict[str, str]:
    """The absolute path of each key-output, once the package's tasks have ended."""
    return {
        output.name: os.path.join(root, path)
        for output, path in results.made_outputs(root, read_summary(root), None)
    }


def describe(root: str, group: Group, replica: int) -> Mapping[str, str]:
    """A task's command, references, replica and iteration, for the views."""
    if not group.spawns:
        return {"run": group.entry}
    payload = msgspec.json.decode(group.payload, type=TaskPayload)
    replica = replica if payload.periodic is None else payload.periodic
    command, counters = payload.spec.command, counters_of(replica, payload.iteration)
    references = command.references_at(payload.iteration)
    executable, arguments = command.split(counters)
    for reference in references:
        reference.gathered = 0  # shown as written, since an aggregator may have a million producers
    arguments = planned_arguments(arguments, references, counters, replica, payload.iteration)
    details = {"run": f"{executable} {arguments}".rstrip()}
    if references:
        details["references"] = ", ".join(each.label(counters) for each in references)
    if payload.spec.replicated:
        details["replica"] = str(replica)
    if payload.iteration is not None:
        details["iteration"] = str(payload.iteration)
    return details
