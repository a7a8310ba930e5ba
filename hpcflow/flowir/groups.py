"""Turns recipes into the engine's groups: at load, and again for each iteration of a loop."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from hpcflow.flowir.recipe import Address, Recipe, Reference, address
from hpcflow.graph.context import STDOUT, Context
from hpcflow.graph.model import Group, Need
from hpcflow.graph.resources import Resources

LOOP_LENGTH = "iterations"  # the output of a loop's driver
CONDITION = "condition"  # the output of the task that decides whether a loop goes on
Reaction = Literal["stop", "continue", "contain"]


class Place(NamedTuple):
    """Where a package stands in a run. Its names and folders have prefixes if it is part of a larger one."""

    root: str = ""
    names: str = ""
    folders: str = ""

    @classmethod
    def of(cls, ctx: Context, own: Address) -> Place:
        folders = ctx.group.folder.removesuffix(own.folder)
        return cls(f"{ctx.root}/{folders}".rstrip("/"), ctx.group.name.removesuffix(own.name), folders)

    def reaction(self, on_failure: Reaction) -> Reaction:
        """A package that is one part of a run does not stop the other parts."""
        return "continue" if self.names and on_failure == "stop" else on_failure


class Order(Struct, omit_defaults=True):
    """The payload of a component's tasks."""

    own: Address
    recipe: Recipe
    iteration: int | None = None
    periodic: int | None = None  # for an observer's run before its last: the replica


class Prototype(Struct):
    """A component's group, short of all that depends on the iteration."""

    recipe: Recipe
    group: Group


class Watch(Struct):
    """The payload of an observer's driver."""

    own: Address
    observer: Prototype
    iteration: int | None


def encoded(payload: object) -> Raw:
    return Raw(msgspec.json.encode(payload))


def driver(own: Address, entry: str, payload: object, place: Place) -> Group:
    """A task that is machinery: it runs beside the head, and is not listed."""
    return Group(
        name=place.names + own.name,
        entry=entry,
        payload=encoded(payload),
        folder=place.folders + own.folder,
        resources=Resources(local=True),
        on_failure=place.reaction("stop"),
        hidden=True,
    )


def beside(model: Group, group: Group, needs: Iterable[Need], place: Place) -> Group:
    """A driver that creates groups for the component `model`, and shares its fate."""
    return replace(
        group,
        needs=tuple(needs),
        grows=True,
        fingerprint=model.fingerprint,
        on_failure=place.reaction(model.on_failure),
        scope=model.scope and place.names + model.scope,
        origin=model.origin,
    )


def groups_of(prototype: Prototype, iteration: int | None, place: Place) -> list[Group]:
    """The component's group, after its driver if it is an observer."""
    recipe = prototype.recipe
    own, references = recipe.address(iteration), recipe.command.references_at(iteration)
    group = replace(
        prototype.group,
        name=place.names + own.name,
        folder=place.folders + own.folder,
        payload=encoded(Order(own, recipe, iteration)),
        needs=needs_of(references, iteration, place),
        on_failure=place.reaction(prototype.group.on_failure),
        scope=prototype.group.scope and place.names + prototype.group.scope,
    )
    if not any(reference.watched for reference in references):
        return [group]
    # The listed task of an observer is its last run. The driver makes those before it.
    own = Address(f"{own.name}@repeat", f"{own.folder}@repeat")
    ended = needs_of([reference for reference in references if not reference.watched], iteration, place)
    watcher = driver(own, "flowir.observer", Watch(own, prototype, iteration), place)
    watcher = beside(prototype.group, watcher, (replace(need, each=False) for need in ended), place)
    group.needs += (Need(watcher.name, control=True, tolerant=True),)
    group.shares_folder = True
    if recipe.repeat and recipe.repeat.last_call is not None:
        limit = max(recipe.repeat.last_call, 1)
        group.resources = replace(group.resources, time=min(group.resources.seconds or limit, limit))
    return [watcher, group]


def needs_of(references: Iterable[Reference], iteration: int | None, place: Place) -> tuple[Need, ...]:
    needs: dict[str, Need] = {}
    for reference in references:
        if reference.iteration == "last":
            needs[reference.loop] = Need(place.names + reference.loop, output=LOOP_LENGTH)
        elif reference.producer:
            for number in reference.iterations(iteration, {}):
                name = address(reference.stage, reference.producer, number).name
                files = (*(needs[name].files if name in needs else ()), product_of(reference))
                needs[name] = Need(place.names + name, each=reference.each, files=tuple(dict.fromkeys(files)))
    return tuple(needs.values())


def product_of(reference: Reference) -> str:
    """What a consumer must see whole: a file if its name is known, or else the producer's folder."""
    if not isinstance(reference.path, str) or is_pattern(reference.path):
        return "."
    return reference.path or (STDOUT if reference.reads_text else ".")


def is_pattern(path: str) -> bool:
    return "*" in path or "?" in path or "[" in path


class Loop(Struct):
    """The payload of a DoWhile's driver."""

    own: Address
    body: list[Prototype]  # producers first


def loop_driver(name: str, body: list[Prototype], place: Place) -> Group:
    """The task that adds a loop's iterations after the first."""
    own = Address(name, f"stages/{name.replace('.', '/', 1)}")
    deciding = next(each.recipe for each in body if each.recipe.condition)
    model = next((each.group for each in body if each.group.scope), body[0].group)
    first_answer = Need(place.names + deciding.address(0).name, output=CONDITION)
    group = beside(model, driver(own, "flowir.loop", Loop(own, body), place), [first_answer], place)
    group.fingerprint = "".join(each.group.fingerprint for each in body)
    return group
