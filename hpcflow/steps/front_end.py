"""The steps front end, as the engine sees it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from hpcflow.errors import InputError, Problem, did_you_mean
from hpcflow.graph.front_end import Conclusion, Progress, Request
from hpcflow.graph.model import NULL, Group
from hpcflow.graph.resources import Resources
from hpcflow.graph.values import Value
from hpcflow.instance.layout import Layout
from hpcflow.steps.calls import STEP_ENTRY, Template, decode_call
from hpcflow.steps.config import config_files, dotted_settings, override, read_config, save_config
from hpcflow.steps.fields import fields_of
from hpcflow.steps.launch import find_root
from hpcflow.steps.naming import CLAIMS, ROOT, folder_of
from hpcflow.steps.package_copies import copy_packages
from hpcflow.steps.parsing import expectation, parse
from hpcflow.steps.step import Step
from hpcflow.steps.summary import summary
from hpcflow.steps.types import type_name
from hpcflow.usercode.sources import Sources

CONFIG_PREFIX = "config_."  # tells a setting from an input of the same name


class StepsWorkflow:
    """A root step with its inputs and settings."""

    warnings: Sequence[str] = ()

    def __init__(
        self, step: type[Step], sources: Sources, inputs: dict[str, Any], config: dict[Any, Any]
    ) -> None:
        self.step, self.code, self.inputs, self.config = step, sources, inputs, config
        stem = os.path.basename(sources.script).removesuffix(".py")
        self.name = (sources.package if stem == "__main__" else stem) or step.__name__

    def outline(self) -> Sequence[Group]:
        local = Resources(local=True)
        return [
            Group(
                ROOT, STEP_ENTRY, NULL, folder_of(ROOT), resources=local, kind=self.step.__name__, grows=True
            )
        ]

    def plan(self) -> Mapping[str, object]:
        inputs, outputs = (
            {name: type_name(field.type) for name, field in fields.items()} for fields in fields_of(self.step)
        )
        return {"steps": {ROOT: {"step": self.step.__name__, "inputs": inputs, "outputs": outputs}}}

    def check(self, programs: bool = True) -> None:
        problems = [
            Problem(
                f"the input {name!r} is missing.",
                f"Give --set {name}=VALUE: {expectation(field.type)}.",
                self.code.script,
            )
            for name, field in fields_of(self.step).inputs.items()
            if field.default is ... and name not in self.inputs
        ]
        if problems:
            raise InputError(*problems)

    def sources(self) -> Sequence[str]:
        return [*self.code.files, *config_files(self.code.folder)]

    def fingerprinted(self, root: str) -> Sequence[Group]:
        """The root needs no fingerprint, since every update replays it."""
        return self.outline()

    def install(self, root: str) -> Sequence[Group]:
        self.code.save(root)
        save_config(root, self.config)
        copy_packages(root, self.code.folder)
        if os.path.exists(claims := f"{Layout(root).workflow}/{CLAIMS}"):
            import shutil

            shutil.rmtree(claims)
        try:
            template = Template(root, self.step)
            template.complete(inputs := dict(self.inputs))
            group = template.group(ROOT, ROOT, inputs, replace(template.resources, local=True), None)
        except TypeError as error:
            raise InputError(Problem(str(error), where=self.code.script)) from None
        return [replace(group, fingerprint="")]


def load(request: Request) -> StepsWorkflow:
    if (
        request.inputs
        or request.data
        or request.variable_files
        or request.platform
        or request.manifest
        or request.dependencies
    ):
        cause = "-i, -d, -a, -p, -s and --manifest are for FlowIR packages."
        raise InputError(Problem(cause, "Give a step its inputs with --set NAME=VALUE.", request.source))
    step, sources = find_root(request)
    fields, config = fields_of(step).inputs, read_config(sources.folder)
    settings = dotted_settings(config)
    inputs, problems = {}, []
    for name, text in request.settings.items():
        field, setting = fields.get(name.replace("-", "_")), name.removeprefix(CONFIG_PREFIX)
        try:
            if field:
                inputs[field.attribute] = parse(field.type, text, request.cwd)
            elif setting in settings:
                override(*settings[setting], text)
            else:
                known = [*fields, *settings]
                fix = did_you_mean(setting, known, f"Choose from: {', '.join(known[:30]) or 'nothing'}.")
                cause = f"{step.__name__} has no such input, and configs/ has no such setting."
                problems.append(Problem(cause, fix, f"--set {setting}"))
        except ValueError as error:
            problems.append(Problem(str(error), where=f"--set {setting}"))
    if problems:
        raise InputError(*problems)
    return StepsWorkflow(step, sources, inputs, config)


def observe(root: str, progress: Progress) -> None:
    """Steps write nothing while they run."""


def conclude(root: str, progress: Progress, succeeded: bool) -> Conclusion:
    return Conclusion(summary(progress))


def describe(root: str, group: Group, replica: int) -> Mapping[str, str]:
    if group.entry.startswith("hpcflow.flowir."):  # a task of a Package
        from hpcflow.flowir import front_end as flowir

        return flowir.describe(root, group, replica)
    if group.entry != STEP_ENTRY or group.payload == NULL:
        return {"run": group.kind}
    return {
        "run": group.kind,
        **{name: _shown(value) for name, value in decode_call(group.payload).inputs.items()},
    }


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ".".join(value)
    if not isinstance(value, Value):
        return repr(value)
    if value.needs:
        return f"from {', '.join(map('.'.join, value.needs[:3]))}" + (", ..." if value.needs[3:] else "")
    return "a Python object" if value.json == NULL else bytes(value.json).decode()
