"""What a task's references stand for, and staging them into its folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from hpcflow.flowir.groups import LOOP_LENGTH, Order, Place, is_pattern
from hpcflow.flowir.mentions import substitute
from hpcflow.flowir.recipe import STAGED, Address, Reference, counters_of
from hpcflow.flowir.running.command_line import split_text, too_long
from hpcflow.graph.context import STDERR, STDOUT, Context
from hpcflow.graph.values import Value
from hpcflow.shell.interpolation import HoleValue
from hpcflow.shell.lexer import HOLE
from hpcflow.util.errors import HpcflowError

MAX_TEXT = 16 << 20  # well above any kernel's limit on arguments
SHUT_DOWN = ".shut-down"  # marks the folder of a loop's task that ran and was pruned


class Inputs:
    def __init__(self, ctx: Context, order: Order, place: Place, replica: int) -> None:
        self.ctx, self.order, self.place, self.replica = ctx, order, place, replica
        self.references = order.recipe.command.references_at(order.iteration)
        self.counters = counters_of(replica, order.iteration)
        self.lengths = {
            key[0].removeprefix(place.names): int(value.data)
            for key, value in ctx.values.items()
            if key[1] == LOOP_LENGTH and isinstance(value, Value)
        }

    def _producers(self, reference: Reference) -> Iterator[Address]:
        return reference.producers(self.replica, self.order.iteration, self.lengths)

    def _is_pruned(self, reference: Reference, producer: Address) -> bool:
        if reference.iteration != "last":
            return self.place.names + producer.name in self.ctx.skipped
        # The engine knows only of the edge to the loop's driver.
        with suppress(FileNotFoundError):
            names = os.listdir(f"{self.place.root}/{producer.folder}")
            return SHUT_DOWN in names or STDOUT not in names
        return True

    def pruned_by_loop(self) -> str:
        """The name of a loop's task without which this one does not run."""
        gathered: list[tuple[bool, str]] = []
        for reference in self.references:
            if reference.iteration == "last" or (self.lengths and reference.gathered):
                states = [
                    (self._is_pruned(reference, each), each.name) for each in self._producers(reference)
                ]
                if reference.gathered:
                    gathered += states
                elif all(pruned for pruned, _ in states):
                    return states[-1][1]
        return gathered[-1][1] if gathered and all(pruned for pruned, _ in gathered) else ""

    def targets(self, reference: Reference) -> Iterator[str | None]:
        """The path for each producer. None where a pruned or running producer has nothing to read."""
        file, root = reference.file(self.counters), self.place.root
        if not reference.producer:
            yield self._existing(os.path.join(root, file), reference, "the instance")
            return
        for producer in self._producers(reference):
            folder = f"{root}/{producer.folder}"
            path = f"{folder}/{file}" if file else folder
            if self._is_pruned(reference, producer) or (
                reference.watched and self.order.periodic is not None
            ):
                os.makedirs(folder, exist_ok=True)
                try:
                    yield self._existing(path, reference, producer.name)
                except HpcflowError:
                    yield path if reference.method.endswith("ref") else None
            else:
                yield self._existing(path, reference, producer.name)

    def _existing(self, path: str, reference: Reference, owner: str) -> str:
        if os.path.exists(path):
            return path
        file = reference.file(self.counters)
        if is_pattern(file) and reference.reads_text:
            import glob

            matches = glob.glob(glob.escape(path.removesuffix(file)) + file)
            if len(matches) == 1:
                return matches[0]
            raise HpcflowError(f"{file} must match one file of {owner}, and matches {len(matches)}.")
        raise HpcflowError(f"it refers to {file or 'the folder'} of {owner}, but there is no {path}.")

    def with_holes(self, arguments: str) -> tuple[str, list[HoleValue]]:
        """The arguments with a hole for each reference, and the data for the holes."""
        data: list[HoleValue] = []
        size = 0

        def write(reference: Reference, spelling: str) -> Iterator[str]:
            nonlocal size
            for path in self.targets(reference):
                text = path or ""
                if path and reference.reads_text:
                    text = read_text(path, saved=not reference.producer)
                elif reference.path and spelling.endswith("/:ref") and spelling.count("/") > 1:
                    text += "/"
                data.append(
                    split_text(text, self.place.root) if reference.reads_text else HoleValue.whole(text)
                )
                size += len(text)
                if size > MAX_TEXT:
                    raise too_long(f"{spelling} gives over {MAX_TEXT >> 20} MiB:")
                yield HOLE

        return substitute(arguments, self.references, self.counters, write), data

    def stage(self, references: Sequence[Reference]) -> None:
        for method in STAGED if references else ():
            for reference in references:
                for path in self.targets(reference) if reference.method == method else ():
                    if path:
                        _stage(path, method, self.ctx.folder)


def read_text(path: str, *, saved: bool) -> str:
    """A file that a person has `saved` loses its editor's marks. What a program wrote stays exact."""
    if os.path.isdir(path):
        raise HpcflowError(f"{path} is a folder, so it has no text.\nName a file in it, or use :ref.")
    with open(path, "rb") as file:
        content = file.read(MAX_TEXT + 1)
    if b"\0" in content:
        raise HpcflowError(f"{path} is not text, so it cannot be an argument.\nPass its path with :ref.")
    if saved:
        content = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    return os.fsdecode(content).rstrip("\n")


def _stage(source: str, method: str, folder: str) -> None:
    from hpcflow.flowir import copying

    name = os.path.basename(source)
    if method == "extract":
        from hpcflow.flowir.running.archives import extract

        extract(source, folder)
    elif name not in (STDOUT, STDERR):  # the task's own streams would be written through a link
        (copying.link if method == "link" else copying.copy)(source, f"{folder}/{name}")
