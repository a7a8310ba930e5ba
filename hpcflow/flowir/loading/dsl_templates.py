"""The workflow and component templates of a DSL 2.0 file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from hpcflow.flowir.loading.document import Variables
from hpcflow.flowir.loading.fields import Fields, read_fields
from hpcflow.flowir.loading.findings import Findings, Located
from hpcflow.flowir.loading.shapes import Shapes, at
from hpcflow.util.errors import did_you_mean
from hpcflow.yaml.source import Map

ENTRY = "entry-instance"
MAX_NESTING = 64
MAX_STEPS = 200_000


class Call(NamedTuple):
    step: str
    template: str
    arguments: Variables
    where: str


class Template(Struct):
    where: str
    parameters: dict[str, Located | None]  # with their defaults
    calls: list[Call] | None = None  # None for a component
    fields: Fields = {}
    variables: Variables = {}


def read_templates(shapes: Shapes, top: Map, entry: Located) -> dict[str, Template]:
    templates: dict[str, Template] = {}
    for kind, read in (("workflows", _workflow), ("components", _component)):
        for item in shapes.items(at(top, kind), kind):
            name, template = read(shapes, item)
            if name in templates:
                cause = f"the template {name!r} is defined twice: also at {templates[name].where}."
                shapes.findings.error(item.where, cause, "Rename one.")
            templates[name] = template
    calls = [call for each in templates.values() for call in each.calls or ()]
    uses = [Located(call.template, call.where) for call in calls]
    unknown = [use for use in (entry, *uses) if use.value not in templates]
    for name, where in unknown:
        if name:
            shapes.findings.error(where, f"there is no template {name!r}.", did_you_mean(name, templates))
    components = {name for name, template in templates.items() if template.calls is None}
    named = [(name, templates[name].where) for name in components]
    named += ((call.step, call.where) for call in calls if call.template in components)
    for name, where in named:
        if name[-1:].isdecimal():
            shapes.findings.error(where, f"{name!r} ends in a digit, as only replicas may.", "Rename it.")
    if not unknown and _count_steps(entry.value, templates, {}, (), shapes.findings) > MAX_STEPS:
        cause = f"the workflow expands to more than {MAX_STEPS:,} steps."
        shapes.findings.error(entry.where, cause, "Use workflowAttributes.replicate for repeated work.")
    return templates


def _count_steps(
    name: str,
    templates: dict[str, Template],
    known: dict[str, int],
    trail: tuple[str, ...],
    findings: Findings,
) -> int:
    if name in trail or len(trail) > MAX_NESTING:
        cause = "contains itself" if name in trail else f"is nested more than {MAX_NESTING} deep"
        findings.error(
            templates[name].where, f"the workflow {name!r} {cause}: {' -> '.join((*trail, name))}."
        )
        findings.raise_errors()
    if name not in known:
        calls = templates[name].calls or ()
        known[name] = 1 + sum(
            _count_steps(c.template, templates, known, (*trail, name), findings) for c in calls
        )
    return known[name]


def read_call(shapes: Shapes, item: Located, steps: Mapping[str, Located]) -> Call:
    entry = shapes.mapping(item, "an execute entry", ("target", "args"))
    step = shapes.text(entry, "target", required=True).removeprefix("<").removesuffix(">")
    if step and step not in steps:
        fix = did_you_mean(step, steps, "List it under steps.")
        shapes.findings.error(entry.where("target"), f"there is no step {step!r}.", fix)
    given = shapes.section(entry, "args")
    arguments = {str(name): _value(shapes, at(given, name), str(name)) for name in given}
    return Call(step, steps[step].value if step in steps else "", arguments, item.where)


def _value(shapes: Shapes, item: Located, what: str) -> Located:
    """Text, or the variables of an environment."""
    return (
        Located(shapes.scalars(item, what), item.where)
        if isinstance(item.value, Map)
        else shapes.scalar(item, what)
    )


def _signature(shapes: Shapes, entry: Map) -> tuple[str, Template]:
    signature = shapes.section(entry, "signature", ("name", "description", "parameters"))
    template = Template(entry.where(), {})
    for item in shapes.items(at(signature, "parameters"), "parameters"):
        parameter = shapes.mapping(item, "a parameter", ("name", "default", "description"))
        name = shapes.text(parameter, "name", required=True)
        if name in template.parameters:
            shapes.findings.error(item.where, f"the parameter {name!r} is listed twice.", "Remove one.")
        has_default = parameter.get("default") is not None
        template.parameters[name] = _value(shapes, at(parameter, "default"), name) if has_default else None
    return shapes.text(signature, "name", required=True), template


def _workflow(shapes: Shapes, item: Located) -> tuple[str, Template]:
    entry = shapes.mapping(item, "a workflow", ("signature", "steps", "execute"))
    name, template = _signature(shapes, entry)
    steps = shapes.scalars(at(entry, "steps"), "steps")
    calls: dict[str, Call] = {}
    for each in shapes.items(at(entry, "execute"), "execute"):
        call = read_call(shapes, each, steps)
        if calls.setdefault(call.step, call) is not call:
            shapes.findings.error(
                each.where, f"the step {call.step!r} is executed twice.", "Add a second step."
            )
    for step, (_, where) in steps.items():
        if not steps[step].value:
            shapes.findings.error(where, f"the step {step!r} names no template.")
        elif step not in calls:
            shapes.findings.error(
                where, f"the step {step!r} is never executed.", f"Add '- target: <{step}>'."
            )
    template.calls = list(calls.values())
    return name, template


def _component(shapes: Shapes, item: Located) -> tuple[str, Template]:
    command = item.value.get("command") if isinstance(item.value, Map) else None
    environment = None
    if isinstance(command, Map) and isinstance(command.get("environment"), Map):
        environment = _value(shapes, at(command, "environment"), "command.environment")
    fields, entry = read_fields(shapes, item, "a component", ("signature", "variables"), environment)
    if "references" in fields:
        fix = "Remove it: they follow from the parameters and the arguments."
        shapes.findings.error(fields.pop("references").where, "a DSL component lists no references.", fix)
    name, template = _signature(shapes, entry)
    template.fields, template.variables = fields, shapes.scalars(at(entry, "variables"), "variables")
    for variable, (_, where) in template.variables.items():
        if variable in template.parameters:
            shapes.findings.error(where, f"{variable!r} is both a variable and a parameter.", "Rename one.")
    return name, template
