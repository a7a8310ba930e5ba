"""Reads DSL 2.0, and lowers its tree of steps to FlowIR components."""

from __future__ import annotations

import re
from collections import Counter

from msgspec import Struct

from hpcflow.flowir.loading.document import Document, Draft, KeyOutputDraft, Layer, Variables
from hpcflow.flowir.loading.dsl_templates import ENTRY, Call, Template, read_call, read_templates
from hpcflow.flowir.loading.fields import LISTS, TYPES, Fields
from hpcflow.flowir.loading.files import PackageFiles
from hpcflow.flowir.loading.findings import Located
from hpcflow.flowir.loading.shapes import Shapes, at
from hpcflow.flowir.loading.variables import MAX_LENGTH, USE
from hpcflow.flowir.mentions import METHOD
from hpcflow.flowir.text import REPLICA
from hpcflow.util.errors import did_you_mean

_PATH = rf"(?:[\w./*?-]|{USE}s)"
_PARAMETER = re.compile(USE + r"s(\[?)")
_STEP = re.compile(rf'"<(?P<quoted>{_PATH}+)>"(?=[/:])|<(?P<bare>{_PATH}+)>')
_METHOD_AHEAD = re.compile(rf"{_PATH}*:(?:{METHOD})")
# On its way down the tree, a reference to a step is its path from the entry, between two NULs.
_ANCHORED = re.compile(rf"\0(?P<inside>[^\0]*)\0(?P<after>(?:/{_PATH}*)?)(?P<method>:(?:{METHOD}))?")
_PLAIN = re.compile(rf"(?<![\w./*?)-]){_PATH}+:(?:{METHOD})")
_ENVIRONMENT = "command.environment"


class Step(Struct):
    path: str
    template: Template
    arguments: Variables
    where: str
    stage: int = 0
    name: str = ""


def roman(number: int) -> str:
    text = ""
    for size, letters in zip(
        (1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1),
        ("M", "CM", "D", "CD", "C", "XC", "L", "XL", "X", "IX", "V", "IV", "I"),
        strict=True,
    ):
        count, number = divmod(number, size)
        text += letters * count
    return text


class DSLReader:
    def __init__(self, shapes: Shapes, files: PackageFiles, user: Layer) -> None:
        self.shapes, self.findings, self.files, self.user = shapes, shapes.findings, files, user
        self.document = Document(derived_references=True)
        self.templates: dict[str, Template] = {}
        self.steps: dict[str, Step] = {}  # the components, by path
        self.repeats: Counter[tuple[int, str]] = Counter()

    def read(self, item: Located) -> Document:
        shapes = self.shapes
        top = shapes.mapping(item, "the workflow", ("entrypoint", "workflows", "components"))
        entry = shapes.section(top, "entrypoint", (ENTRY, "execute", "output", "interface"))
        name = Located(shapes.text(entry, ENTRY, required=True), entry.where(ENTRY))
        self.templates = read_templates(shapes, top, name)
        calls = [
            read_call(shapes, each, {ENTRY: name}) for each in shapes.items(at(entry, "execute"), "execute")
        ]
        if len(calls) > 1:
            self.findings.error(entry.where("execute"), f"the entrypoint executes only <{ENTRY}>, and once.")
        self.findings.raise_errors()
        call = calls[0] if calls else Call(ENTRY, name.value, {}, name.where)
        self._visit(self._entry_step(call))
        for step in self.steps.values():
            self.document.drafts.append(self._lower(step))
        if not self.steps:
            self.findings.error(name.where, "the workflow has no steps to run.")
        for each in shapes.items(at(entry, "output"), "output"):
            output = shapes.mapping(each, "a key-output", ("name", "data-in", "description", "type"))
            reference = Located(shapes.text(output, "data-in", required=True), output.where("data-in"))
            self.document.outputs.append(
                KeyOutputDraft(
                    shapes.text(output, "name", required=True),
                    self._named(self._anchored(reference, "", [call])),
                    shapes.text(output, "description"),
                    shapes.text(output, "type"),
                )
            )
        if entry.get("interface"):
            self.document.interface = at(entry, "interface")
        return self.document

    def _entry_step(self, call: Call) -> Step:
        parameters = self.templates[call.template].parameters
        for name, (_, where) in self.user.everywhere.items():
            if name not in parameters:
                cause, fix = f"{call.template} has no parameter {name!r}.", did_you_mean(name, parameters)
                if where == "--set":
                    self.findings.error(where, cause, fix)
                else:
                    self.findings.warn(where, f"{cause} {fix}".rstrip())
        files = {
            name: f"input/{name.removeprefix('input.')}" for name in parameters if name.startswith("input.")
        }
        inputs = {
            name: Located(path, call.where)
            for name, path in files.items()
            if parameters[name] is None or path in self.files.placements
        }
        given = {name: item for name, item in self.user.everywhere.items() if name in parameters}
        step = self._step(ENTRY, call, inputs | call.arguments | given)
        scalars = {name: item for name, item in step.arguments.items() if isinstance(item.value, str)}
        self.document.defaults = Layer(scalars)
        return step

    def _step(self, path: str, call: Call, given: Variables) -> Step:
        template = self.templates[call.template]
        for name, item in given.items():
            if name not in template.parameters:
                cause = f"{call.template} has no parameter {name!r}."
                self.findings.error(item.where, cause, did_you_mean(name, template.parameters))
        arguments = {}
        for name, default in template.parameters.items():
            if name not in given and default is None:
                fix = "Add it to args, or give the parameter a default."
                self.findings.error(
                    call.where, f"the parameter {name!r} of {call.template} has no value.", fix
                )
            arguments[name] = given.get(name) or default or Located("", call.where)
        # A default may be written in terms of the other parameters.
        arguments |= {
            name: self._filled(arguments[name], arguments) for name in arguments if name not in given
        }
        return Step(path, template, arguments, call.where)

    def _visit(self, step: Step) -> None:
        calls = step.template.calls
        if calls is None:
            match = re.fullmatch(r"(?:stage(\d{1,6})\.)?(.*)", step.path.rpartition("/")[2], re.DOTALL)
            assert match
            step.stage, name = int(match[1] or 0), match[2]
            earlier = self.repeats[step.stage, name]
            step.name = f"{name}-{roman(earlier)}" if earlier else name
            self.repeats[step.stage, name] += 1
            self.steps[step.path] = step
            return
        for call in sorted(calls, key=lambda call: self.templates[call.template].calls is not None):
            given = {
                name: self._filled(self._anchored(item, f"{step.path}/", calls), step.arguments, strict=True)
                for name, item in call.arguments.items()
            }
            self._visit(self._step(f"{step.path}/{call.step}", call, given))

    def _anchored(self, item: Located, workflow: str, calls: list[Call]) -> Located:
        def anchor(match: re.Match[str]) -> str:
            path = match["quoted"] or match["bare"]
            step, steps = path.partition("/")[0], [call.step for call in calls]
            if step in steps:
                return f"\0{workflow}{path}\0"
            if _METHOD_AHEAD.match(item.value, match.end()):
                fix = did_you_mean(step, steps, f"Its steps are {', '.join(steps)}.")
                self.findings.error(item.where, f"this workflow has no step {step!r}.", fix)
            return match[0]

        return Located(_STEP.sub(anchor, item.value), item.where) if isinstance(item.value, str) else item

    def _filled(self, item: Located, arguments: Variables, *, strict: bool = False) -> Located:
        """Substitute parameters. Unless `strict`, other names and arrays are left to FlowIR's variables."""

        def value(match: re.Match[str]) -> str:
            name = match[1]
            if name not in arguments:
                if strict and name != REPLICA:
                    cause = f"this workflow has no parameter {name!r}."
                    self.findings.error(item.where, cause, did_you_mean(name, arguments))
                return match[0]
            text = arguments[name].value
            if not isinstance(text, str):
                fix = f"A mapping can only be the whole of {_ENVIRONMENT}."
                self.findings.error(item.where, f"the parameter {name!r} holds a mapping.", fix)
                return ""
            if match[2]:  # a variable of its own keeps the value for the index, wherever that is applied
                self.document.defaults.everywhere[
                    name := f"{name}.{len(self.document.defaults.everywhere)}"
                ] = Located(text, item.where)
                return f"%({name})s["
            if len(text) * item.value.count(match[0]) > MAX_LENGTH:
                self.findings.error(item.where, f"this expands to more than {MAX_LENGTH >> 20} MiB.")
                self.findings.raise_errors()
            return text

        if isinstance(item.value, dict):
            filled = {key: self._filled(each, arguments, strict=strict) for key, each in item.value.items()}
            return Located(filled, item.where)
        if (whole := _PARAMETER.fullmatch(item.value)) and not whole[2] and whole[1] in arguments:
            return arguments[whole[1]]
        return Located(_PARAMETER.sub(value, item.value), item.where)

    def _named(self, item: Located, found: list[Located] | None = None, *, used: bool = True) -> Located:
        """Write references as FlowIR does, and add them to `found`."""

        def name(match: re.Match[str]) -> str:
            parts = f"{match['inside']}{match['after']}".split("/")
            for length in range(1, len(parts) + 1):
                if step := self.steps.get("/".join(parts[:length])):
                    break
            else:
                fix = "Name the step inside it that writes the file, as <workflow/step>."
                self.findings.error(item.where, f"<{'/'.join(parts[1:])}> is not a component's step.", fix)
                return ""
            text = "/".join([f"stage{step.stage}.{step.name}", *filter(None, parts[length:])])
            if not match["method"] and used:
                fix = "Add :ref for its path, or :output for its text."
                self.findings.error(item.where, f"the reference <{'/'.join(parts[1:])}> has no method.", fix)
            elif match["method"] and found is not None:
                found.append(Located(text + match["method"], item.where))
            return text + (match["method"] or "")

        if found is not None and ":" in item.value:
            plain = (match[0] for match in _PLAIN.finditer(_ANCHORED.sub(" ", item.value)))
            found += (
                Located(text, item.where) for text in plain if self.files.holds(text.rpartition(":")[0])
            )
        return Located(_ANCHORED.sub(name, item.value), item.where)

    def _lower(self, step: Step) -> Draft:
        found: list[Located] = []
        fields: Fields = dict(step.template.fields)

        def lowered(item: Located, references: list[Located] | None = None) -> Located:
            filled = self._filled(item, step.arguments)
            if isinstance(filled.value, dict):
                self.findings.error(item.where, f"a mapping can only be the whole of {_ENVIRONMENT}.")
                return Located("", item.where)
            return self._named(filled, references)

        if written := fields.get("command.arguments"):
            known = [*step.arguments, *step.template.variables, REPLICA]
            for name in re.findall(f"{USE}s", written.value):
                if name not in known:
                    fix = did_you_mean(name, known, "Add it to the component's parameters.")
                    self.findings.error(written.where, f"this component has no parameter {name!r}.", fix)
        for name, item in step.template.fields.items():
            if name in LISTS:
                fields[name] = Located([lowered(each) for each in item.value], item.where)
            elif name == _ENVIRONMENT:
                fields[name] = self._environment(self._filled(item, step.arguments), step)
            elif name in TYPES:
                fields[name] = lowered(item, found if name == "command.arguments" else None)
        variables = {name: lowered(item, found) for name, item in step.template.variables.items()}
        for item in step.arguments.values():
            if isinstance(item.value, str):
                self._named(item, found, used=False)
        fields["references"] = Located(list({item.value: item for item in found}.values()), step.where)
        return Draft(step.stage, step.name, step.where, fields, variables)

    def _environment(self, item: Located, step: Step) -> Located:
        if not isinstance(item.value, dict):
            return item
        if any("\0" in each.value for each in item.value.values()):
            fix = "Pass it in the arguments."
            self.findings.error(item.where, "an environment cannot refer to the output of a step.", fix)
        name = f"env{len(self.document.environments)}"
        self.document.environments[name] = item.value
        return Located(name, item.where)
