"""A loaded package: the front end's `Workflow`."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence

from hpcflow.flowir.groups import Place
from hpcflow.flowir.loading.components import Components
from hpcflow.flowir.loading.document import Document, Layer
from hpcflow.flowir.loading.fields import number
from hpcflow.flowir.loading.files import DSL_FILE, PackageFiles
from hpcflow.flowir.loading.findings import Findings, Located
from hpcflow.flowir.loading.flowir_reader import DEFAULT, FlowIRReader
from hpcflow.flowir.loading.outline import Outline
from hpcflow.flowir.loading.outputs import read_interface, read_key_outputs
from hpcflow.flowir.loading.settings import Settings
from hpcflow.flowir.loading.shapes import Shapes
from hpcflow.flowir.loading.targets import Targets
from hpcflow.flowir.loading.user_variables import read_user_variables
from hpcflow.flowir.loading.variable_review import resolve_unused, review_user_values
from hpcflow.flowir.loading.variables import Scopes
from hpcflow.flowir.loading.wiring import wire
from hpcflow.flowir.summary import Summary, read_summary, write_summary
from hpcflow.graph.front_end import Request
from hpcflow.graph.model import Group
from hpcflow.util.errors import InputError, Problem
from hpcflow.yaml.source import Map, read_yaml


class Package:
    def __init__(self, request: Request) -> None:
        findings = Findings()
        self.files = PackageFiles(request, findings)
        self.name, self.platform = self.files.name, request.platform or DEFAULT
        self.user = read_user_variables(self.files, Shapes(findings))
        document, is_dsl = self._read(findings)
        self.scopes = Scopes(document, Layer() if is_dsl else self.user, self.files, findings)
        targets = Targets(self.scopes)
        nodes = wire(targets)
        components = Components(targets, nodes)
        for node in nodes.values():
            components.build(node)
        components.set_conditions()
        self.components = list(components.built.values())
        self.prototypes = [component.prototype for component in self.components]
        self.outputs = read_key_outputs(targets, nodes)
        self.stage_weights = self._stage_weights(document)
        if not findings.errors:  # or else a value may seem unused only because its user is broken
            review_user_values(self.scopes)
        if not is_dsl:
            resolve_unused(each.scope for each in self.components)
        self.interface = (
            read_interface(document.interface, self.scopes, self.outputs) if document.interface else None
        )
        if findings.errors:  # so that one round of edits is enough
            self._check(findings, programs=False)
            findings.raise_errors()
        self.graph = Outline(self.prototypes, self.outputs, self.interface, self.files)
        self.warnings: Sequence[str] = findings.all_warnings()

    def _read(self, findings: Findings) -> tuple[Document, bool]:
        files = self.files
        data = read_yaml(files.workflow, files.label, times_as_text=True, report=findings.include)
        top = Located(data, f"{files.label}:1")
        is_dsl = isinstance(data, Map) and ("entrypoint" in data or "workflows" in data)
        if is_dsl or (files.standalone and files.workflow.endswith(DSL_FILE)):
            from hpcflow.flowir.loading.dsl_reader import DSLReader

            if self.platform != DEFAULT:
                findings.error("-p", "a DSL 2.0 workflow has no platforms.", "Leave out -p.")
            document = DSLReader(Shapes(findings), files, self.user).read(top)
            findings.raise_errors()  # what was lowered wrongly would only bring more, and obscure, errors
        else:
            document = FlowIRReader(Shapes(findings), files.workflow, self.platform).read(top)
        files.add_declared(document, is_dsl)
        return document, is_dsl

    def _stage_weights(self, document: Document) -> list[float]:
        """Each stage's share of the progress. Those with no weight share what the others leave."""
        first_in = {draft.stage: draft for draft in document.drafts}
        stated = {
            stage: Settings(first_in[stage], self.scopes.stage(stage)).typed(
                "stage-weight", item, number, 0.0
            )
            for stage, item in document.stage_weights.items()
            if stage in first_in
        }
        rest = max(1 - sum(stated.values()), 0) / max(len(first_in) - len(stated), 1)
        return [stated.get(stage, rest) for stage in sorted(first_in)]

    def outline(self) -> Sequence[Group]:
        return self.graph.groups(Place())

    def plan(self) -> Mapping[str, object]:
        return self.graph.plan()

    def sources(self) -> Sequence[str]:
        folder = os.path.dirname(self.files.workflow)
        scripts = (
            f"{path}/{name}"
            for top in ("bin", "hooks")
            for path, _, names in os.walk(self.files.locate(top))
            for name in names
        )
        given = (*self.files.request.variable_files, *filter(None, [self.files.request.manifest]))
        return [
            self.files.workflow,
            *(os.path.join(folder, file) for file in self.scopes.document.imported_files),
            *(os.path.join(self.files.request.cwd, file) for file in given),
            *(
                each.source
                for target, each in self.files.placements.items()
                if target.startswith(("input/", "data/"))
            ),
            *scripts,
        ]

    def check(self, programs: bool = True) -> None:
        """Without `programs`, only the package's own are looked for: jobs may have another PATH."""
        findings = Findings()
        self._check(findings, programs)
        findings.raise_errors()

    def _check(self, findings: Findings, programs: bool) -> None:
        from hpcflow.flowir.loading.checks import Checks

        findings.include(InputError(*self.files.absent))
        checks = Checks(self.files, findings, programs)
        for component in self.components:
            checks.component(component)
        for path, where in self.scopes.indexed.items():
            checks.file(path, where)
        if self.interface and (written := self.scopes.document.interface):
            checks.interface(self.interface, written.where)

    def install(self, root: str, place: Place | None = None) -> Sequence[Group]:
        from hpcflow.flowir.loading.installing import place_files, write_records

        if os.path.realpath(root) == os.path.realpath(self.files.source):
            raise InputError(
                Problem("an instance cannot be its own package.", "Name the package's folder.", root)
            )
        place_files(self.files, root)
        try:
            summary = read_summary(root)
        except FileNotFoundError:
            summary = Summary(_new_run_id(), time.time(), [], [], [])
        summary.outputs, summary.stage_weights = self.outputs, self.stage_weights
        summary.leaves = self.graph.leaves(len(self.stage_weights) - 1)
        write_summary(root, summary)
        write_records(self.scopes, self.user, [each.draft for each in self.components], root)
        for prototype in self.prototypes:
            prototype.recipe.constants = {"FLOW_EXPERIMENT_NAME": self.name, "FLOW_RUN_ID": summary.run_id}
        return self.fingerprinted(root, place)

    def fingerprinted(self, root: str, place: Place | None = None) -> Sequence[Group]:
        from hpcflow.flowir.loading.fingerprints import Fingerprints, digest

        fingerprints = Fingerprints(self.files)
        for prototype in self.prototypes:
            prototype.group.fingerprint = fingerprints.of(prototype.recipe)
        installed = self.graph.groups(place or Place())
        for group in installed:
            if not group.fingerprint:  # the tasks that call hooks
                inputs = self.interface.inputs.paths if self.interface else []
                stamps = [fingerprints.stamp(path, code=path == "hooks") for path in ("hooks", *inputs)]
                group.fingerprint = digest(group.payload, stamps)
        return installed


def _new_run_id() -> str:
    """A version 4 UUID. The uuid module takes longer to import than a task takes to run."""
    digits = os.urandom(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"
