"""The graph that a package's run starts with: as groups for the engine, and as a plan for the user."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from hpcflow.flowir import groups
from hpcflow.flowir.groups import Place, Prototype
from hpcflow.flowir.loading.files import PackageFiles
from hpcflow.flowir.mentions import planned_arguments
from hpcflow.flowir.recipe import Address, Recipe, counters_of
from hpcflow.flowir.summary import STAGE_WATCH, Interface, KeyOutput, StageWatch
from hpcflow.graph.model import Group, Need


class Outline:
    def __init__(
        self,
        prototypes: list[Prototype],
        outputs: list[KeyOutput],
        interface: Interface | None,
        files: PackageFiles,
    ) -> None:
        self.prototypes, self.interface, self.files = prototypes, interface, files
        self._note_products(outputs)

    def _note_products(self, outputs: list[KeyOutput]) -> None:
        products: dict[tuple[int, str], dict[str, None]] = {}
        references = [each for prototype in self.prototypes for each in prototype.recipe.command.references]
        references += [each.later for each in references if each.later]
        for reference in references + [output.reference for output in outputs]:
            products.setdefault((reference.stage, reference.producer), {})[groups.product_of(reference)] = (
                None
            )
        for prototype in self.prototypes:
            prototype.group.products = tuple(
                products.get((prototype.recipe.stage, prototype.recipe.name), ())
            )

    def groups(self, place: Place) -> list[Group]:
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
            found.append(replace(groups.driver(STAGE_WATCH, "flowir.stage_hook", watch, place), grows=True))
        return found + self._interface_groups(place)

    def _has_stage_hook(self) -> bool:
        with suppress(OSError), open(self.files.locate("hooks/status.py"), "rb") as file:
            return b"IsStageComplete" in file.read()
        return False

    def _interface_groups(self, place: Place) -> list[Group]:
        if not self.interface:
            return []
        own = Address("interface.input-ids", "output/interface/input-ids")
        inputs = groups.driver(own, "flowir.input_ids", replace(self.interface, own=own), place)
        if not self.interface.properties:
            return [inputs]
        own = Address("interface.properties", "output/interface/properties")
        table = groups.driver(own, "flowir.properties", replace(self.interface, own=own), place)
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
                for leaf in self.leaves(0)
                if (name := place.names + leaf) not in needed
            )
        return [inputs, table]

    def leaves(self, first_stage: int) -> list[str]:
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


def _first_iteration(recipe: Recipe) -> int | None:
    return 0 if recipe.loop else None
