"""A loaded package: the front end's `Workflow`."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from hpcflow.errors import InputError, Problem
from hpcflow.flowir import groups
from hpcflow.flowir.groups import Place, Prototype
from hpcflow.flowir.loading.components import Components
from hpcflow.flowir.loading.document import Document, Layer
from hpcflow.flowir.loading.fields import number
from hpcflow.flowir.loading.files import DSL_FILE, PackageFiles
from hpcflow.flowir.loading.findings import Findings, Located
from hpcflow.flowir.loading.flowir_reader import DEFAULT, FlowIRReader
from hpcflow.flowir.loading.outputs import read_interface, read_key_outputs
from hpcflow.flowir.loading.settings import Settings
from hpcflow.flowir.loading.shapes import Shapes
from hpcflow.flowir.loading.targets import Targets
from hpcflow.flowir.loading.user_variables import read_user_variables
from hpcflow.flowir.loading.variables import Scopes
from hpcflow.flowir.loading.wiring import wire
from hpcflow.flowir.mentions import planned_arguments
from hpcflow.flowir.recipe import Address, Recipe, counters_of
from hpcflow.flowir.summary import STAGE_WATCH, StageWatch, Summary, read_summary, write_summary
from hpcflow.graph.front_end import Request
from hpcflow.graph.model import Group, Need
from hpcflow.yaml_source import Map, read_yaml


class Package:
    def __init__(self, request: Request) -> None:
        findings = Findings()
        self.files = PackageFiles(request, findings)
        self.name, self.platform = self.files.name, request.platform or DEFAULT
        self.user = read_user_variables(request, Shapes(findings))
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
            self.scopes.review_user_values(seen_by_hooks=bool(document.interface))
        self.interface = document.interface and read_interface(document.interface, self.scopes, self.outputs)
        findings.raise_errors()
        self._note_products()
        self.warnings: Sequence[str] = findings.all_warnings()

    def _read(self, findings: Findings) -> tuple[Document, bool]:
        files = self.files
        data = read_yaml(files.workflow, files.label, times_as_text=True)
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

    def _note_products(self) -> None:
        products: dict[tuple[int, str], dict[str, None]] = {}
        references = [each for prototype in self.prototypes for each in prototype.recipe.command.references]
        references += [each.later for each in references if each.later]
        for reference in references + [output.reference for output in self.outputs]:
            products.setdefault((reference.stage, reference.producer), {})[groups.product_of(reference)] = (
                None
            )
        for prototype in self.prototypes:
            prototype.group.products = tuple(
                products.get((prototype.recipe.stage, prototype.recipe.name), ())
            )

    def outline(self) -> Sequence[Group]:
        return self._groups(Place())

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

    def _groups(self, place: Place) -> list[Group]:
        """A loop shows as its first iteration, and the driver that will add the others."""
        found: list[Group] = []
        by_stage: dict[int, list[str]] = {}
        loops: dict[str, list[Prototype]] = {}
        for prototype in self.prototypes:
            loops.setdefault(prototype.recipe.loop, []).append(prototype)
        for prototype in self.prototypes:
            recipe = prototype.recipe
            added = groups.groups_of(prototype, _first_iteration(recipe), place)
            if recipe.loop and prototype is loops[recipe.loop][-1]:
                added.append(groups.loop_driver(recipe.loop, loops[recipe.loop], place))
            found += added
            by_stage.setdefault(recipe.stage, []).extend(group.name for group in added)
        if self._has_stage_hook():
            watch = StageWatch(STAGE_WATCH, [by_stage[stage] for stage in sorted(by_stage)])
            found.append(replace(groups.driver(STAGE_WATCH, "stage_hook:watch", watch, place), grows=True))
        return found + self._interface_groups(place)

    def _has_stage_hook(self) -> bool:
        with suppress(OSError), open(self.files.locate("hooks/status.py"), "rb") as file:
            return b"IsStageComplete" in file.read()
        return False

    def _interface_groups(self, place: Place) -> list[Group]:
        if not self.interface:
            return []
        own = Address("interface.input-ids", "output/interface/input-ids")
        inputs = groups.driver(own, "interface:read_input_ids", replace(self.interface, own=own), place)
        if not self.interface.properties:
            return [inputs]
        own = Address("interface.properties", "output/interface/properties")
        table = groups.driver(own, "interface:read_properties", replace(self.interface, own=own), place)
        sources = [
            replace(each.key_output.reference, each=False)
            for each in self.interface.properties
            if each.key_output
        ]
        table.needs = (Need(inputs.name), *groups.needs_of(sources, None, place))
        if any(each.paths for each in self.interface.properties):  # any task may write those
            needed = {need.producer for need in table.needs}
            table.needs += tuple(
                Need(name, tolerant=True)
                for leaf in self._leaves(0)
                if (name := place.names + leaf) not in needed
            )
        return [inputs, table]

    def _leaves(self, first_stage: int) -> list[str]:
        """The groups with no consumers, from a stage on."""
        recipes = [prototype.recipe for prototype in self.prototypes]
        consumed = {(each.stage, each.producer) for recipe in recipes for each in recipe.command.references}
        leaves = (r for r in recipes if r.stage >= first_stage and (r.stage, r.name) not in consumed)
        return list(dict.fromkeys(recipe.loop or recipe.address(None).name for recipe in leaves))

    def plan(self) -> Mapping[str, object]:
        tasks = {}
        conditions = {each.recipe.loop: each.recipe for each in self.prototypes if each.recipe.condition}
        lengths = dict.fromkeys(conditions, 1)
        for prototype in self.prototypes:
            recipe, iteration = prototype.recipe, _first_iteration(prototype.recipe)
            references = recipe.command.references
            for replica in range(prototype.group.count):
                counters = counters_of(replica, iteration)
                executable, arguments = recipe.command.split(counters)
                needs = {
                    producer.name
                    for reference in references
                    if reference.producer
                    for producer in reference.producers(replica, iteration, lengths)
                }
                needs.update(
                    conditions[each.loop].address(0).name for each in references if each.iteration == "last"
                )
                tasks[recipe.address(iteration, replica).name] = {
                    "executable": executable,
                    "arguments": planned_arguments(arguments, references, counters, replica, iteration),
                    "needs": sorted(needs),
                }
        return {"components": tasks}

    def check(self, programs: bool = True) -> None:
        """Without `programs`, only the package's own are looked for: jobs may have another PATH."""
        from hpcflow.flowir.loading.checks import Checks

        findings = Findings()
        findings.include(InputError(*self.files.absent))
        checks = Checks(self.files, findings, programs)
        for component in self.components:
            checks.component(component)
        for path, where in self.scopes.indexed.items():
            checks.file(path, where)
        if self.interface and (written := self.scopes.document.interface):
            checks.interface(self.interface, written.where)
        findings.raise_errors()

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
        summary.leaves = self._leaves(len(self.stage_weights) - 1) or self._leaves(0)
        write_summary(root, summary)
        write_records(self.files, self.user, self._flattened(), root)
        for prototype in self.prototypes:
            prototype.recipe.constants = {"FLOW_EXPERIMENT_NAME": self.name, "FLOW_RUN_ID": summary.run_id}
        return self.fingerprinted(root, place)

    def fingerprinted(self, root: str, place: Place | None = None) -> Sequence[Group]:
        from hpcflow.flowir.loading.fingerprints import Fingerprints, digest

        fingerprints = Fingerprints(self.files)
        for prototype in self.prototypes:
            prototype.group.fingerprint = fingerprints.of(prototype.recipe)
        installed = self._groups(place or Place())
        for group in installed:
            if not group.fingerprint:  # the tasks that call hooks
                inputs = self.interface.inputs.paths if self.interface else []
                stamps = [fingerprints.stamp(path, code=path == "hooks") for path in ("hooks", *inputs)]
                group.fingerprint = digest(group.payload, stamps)
        return installed

    def _flattened(self) -> object:
        """The workflow on its platform, with blueprints applied and the variables of each scope."""
        components = []
        for _, draft, _ in self.components:
            entry: dict[str, object] = {"stage": draft.stage, "name": draft.name}
            for name, (value, _) in draft.fields.items():
                *sections, key = name.split(".")
                section: dict[str, object] = entry
                for part in sections:
                    section = section.setdefault(part, {})  # type: ignore[assignment]
                section[key] = [item.value for item in value] if type(value) is list else value
            components.append(entry | ({"variables": _plain(draft.variables)} if draft.variables else {}))
        stages = {
            stage: _plain(self.scopes.stage(stage).definitions) for stage in range(len(self.stage_weights))
        }
        return {
            "variables": {DEFAULT: {"global": _plain(self.scopes.package.definitions), "stages": stages}},
            "environments": {DEFAULT: {k: _plain(v) for k, v in self.scopes.document.environments.items()}},
            "components": components,
        }


def _plain(values: Mapping[str, Located]) -> dict[str, object]:
    return {name: item.value for name, item in values.items()}


def _first_iteration(recipe: Recipe) -> int | None:
    return 0 if recipe.loop else None


def _new_run_id() -> str:
    """A version 4 UUID. The uuid module takes longer to import than a task takes to run."""
    digits = os.urandom(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"
