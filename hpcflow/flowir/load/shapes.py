"""FlowIR's shapes of data, whose values keep their positions for the errors of later phases."""

from __future__ import annotations

from collections.abc import Iterator

from hpcflow.flowir.load.findings import LoadFindings, Located, printed
from hpcflow.yaml.shapes import ShapeChecker
from hpcflow.yaml.source import Map


def at(parent: Map, key: object) -> Located:
    """A mapping's value for a key, or None, with its position."""
    return Located(parent.get(key), parent.where(key))


class Shapes(ShapeChecker):
    """Reports to the findings of a load."""

    def __init__(self, findings: LoadFindings) -> None:
        super().__init__(findings.error)
        self.findings = findings

    def required(self, parent: Map, key: str) -> Located:
        """The text under a key that must be there."""
        return Located(self.text(parent, key, required=True), parent.where(key))

    def entries(self, parent: Map, key: str) -> list[Located]:
        """The items of the list under a key."""
        return self.items(at(parent, key), key)

    def items(self, item: Located, what: str) -> list[Located]:
        values = self.sequence(item, what)
        return [Located(value, values.where(index)) for index, value in enumerate(values)]

    def scalar(self, item: Located, what: str) -> Located:
        if isinstance(item.value, (int, float)):
            return printed(item.value, item.where)
        return Located(self.string(item, what), item.where)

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

    def by_stage(self, parent: Map, key: str) -> Iterator[tuple[int, Located]]:
        """The values of the mapping under a key, whose own keys are stages."""
        stages = self.section(parent, key)
        return ((self.stage(Located(name, stages.where(name))), at(stages, name)) for name in stages)
