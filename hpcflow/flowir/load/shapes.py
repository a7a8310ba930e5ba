"""Reading YAML data of an expected shape. What does not fit is reported, and read as empty."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from hpcflow.flowir.load.findings import LoadFindings, Located, printed
from hpcflow.util.errors import did_you_mean
from hpcflow.yaml.source import Map, Seq


def at(parent: Map, key: object) -> Located:
    """A mapping's value for a key, or None, with its position."""
    return Located(parent.get(key), parent.where(key))


def kind_of(value: object) -> str:
    return "a mapping" if isinstance(value, dict) else "a list" if isinstance(value, list) else repr(value)


class Shapes:
    """Each method checks and returns one shape of data. `what` names the data in errors."""

    def __init__(self, findings: LoadFindings) -> None:
        self.findings = findings

    def mapping(self, item: Located, what: str, keys: Collection[str] | None = None) -> Map:
        """A mapping, whose keys must be among `keys` if those are given."""
        value = item.value
        if not isinstance(value, Map):
            if value is not None:
                self.findings.error(item.where, f"{what} must be a mapping, not {kind_of(value)}.")
            file, _, line = item.where.rpartition(":")
            return Map(file, int(line))
        if keys is not None:
            for key in value:
                if key not in keys:
                    fix = did_you_mean(str(key), keys, f"The keys here are {', '.join(keys)}.")
                    self.findings.error(value.where(key), f"unknown key {key!r} in {what}.", fix)
        return value

    def section(self, parent: Map, key: str, keys: Collection[str] | None = None) -> Map:
        """The mapping under a key."""
        return self.mapping(at(parent, key), key, keys)

    def items(self, item: Located, what: str) -> list[Located]:
        if isinstance(item.value, Seq):
            return [Located(value, item.value.where(index)) for index, value in enumerate(item.value)]
        if item.value is not None:
            fix = "Put each item on a line that starts with '- ', or write [item, item]."
            self.findings.error(item.where, f"{what} must be a list, not {kind_of(item.value)}.", fix)
        return []

    def scalar(self, item: Located, what: str) -> Located:
        """A single value, as Python prints it."""
        if isinstance(item.value, (dict, list)):
            fix = "Write it as one string, in quotes."
            self.findings.error(item.where, f"{what} must be a single value, not {kind_of(item.value)}.", fix)
            return Located("", item.where)
        if isinstance(item.value, int | float):
            return printed(item.value, item.where)
        text = item.value or ""
        if "\0" in text:
            self.findings.error(item.where, f"{what} holds a NUL character.", "Remove it.")
        return Located(text, item.where)

    def text(self, parent: Map, key: str, *, required: bool = False) -> str:
        if required and parent.get(key) in (None, ""):
            self.findings.error(parent.where(key), f"{key!r} is missing.", f"Add '{key}: ...' here.")
        text: str = self.scalar(at(parent, key), key).value
        return text

    def texts(self, item: Located, what: str) -> list[Located]:
        return [self.scalar(each, f"an item of {what}") for each in self.items(item, what)]

    def scalars(self, item: Located, what: str) -> dict[str, Located]:
        values = self.mapping(item, what)
        return {str(key): self.scalar(at(values, key), str(key)) for key in values}

    def variables(self, item: Located, what: str) -> dict[str, Located]:
        """Scalars that must each have a value."""
        values = self.mapping(item, what)
        for key, value in values.items():
            if value is None:
                fix = 'Give it one, or write "" for empty text.'
                self.findings.error(values.where(key), f"{key!r} has no value.", fix)
        return self.scalars(Located(values, item.where), what)

    def stage(self, item: Located) -> int:
        """A stage's number, written as 1 or stage1."""
        text = str(item.value or 0).removeprefix("stage")
        if text.isdecimal() and len(text) < 7:
            return int(text)
        self.findings.error(item.where, f"{item.value!r} is not a stage.", "Write a number from 0.")
        return 0

    def by_stage(self, item: Located, what: str) -> Iterator[tuple[int, Located]]:
        stages = self.mapping(item, what)
        return ((self.stage(Located(key, stages.where(key))), at(stages, key)) for key in stages)
