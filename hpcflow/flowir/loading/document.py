"""A workflow for one platform, with its variables still unresolved. FlowIR and DSL both come to this."""

from __future__ import annotations

from msgspec import Struct, field

from hpcflow.flowir.loading.fields import Fields
from hpcflow.flowir.loading.findings import Located

Variables = dict[str, Located]


class Layer(Struct):
    """Variables or component fields: for the whole workflow, and for single stages."""

    everywhere: dict[str, Located] = {}
    stages: dict[int, dict[str, Located]] = {}


class Import(Struct, eq=False):
    """A `$import` entry and its document."""

    stage: int
    name: str
    where: str
    bindings: dict[str, Located]  # references, as written outside the document
    loop_bindings: dict[str, Located]
    condition: Located | None  # set for a DoWhile


class Draft(Struct, eq=False):
    """A component, with its blueprints and override applied."""

    stage: int
    name: str
    where: str
    fields: Fields
    variables: Variables
    source: Import | None = None

    @property
    def id(self) -> str:
        return f"stage{self.stage}.{self.name}"

    @property
    def loop(self) -> Import | None:
        return self.source if self.source and self.source.condition else None


class KeyOutputDraft(Struct):
    name: str
    reference: Located
    description: str
    type: str
    stages: list[int] = []


class Document(Struct):
    drafts: list[Draft] = []
    defaults: Layer = field(default_factory=Layer)  # the default platform's variables
    platform: Layer = field(default_factory=Layer)  # the chosen platform's, if it is another
    environments: dict[str, Variables] = {}  # by lower-cased name
    outputs: list[KeyOutputDraft] = []
    interface: Located | None = None
    dependencies: list[Located] = []
    virtual_environments: list[Located] = []
    stage_weights: dict[int, Located] = {}
    imported_files: list[str] = []
    derived_references: bool = False  # they come from parameters, so the arguments need not use them
