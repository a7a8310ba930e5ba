"""Rules for the shape of the source that the import contracts in pyproject.toml cannot state."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter

from support import REPOSITORY

MODULES = {
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for base, pattern in ((REPOSITORY, "hpcflow/**/*.py"), (REPOSITORY / "backends", "**/*.py"))
    for path in base.glob(pattern)
}
ENGINE = ("graph", "instance", "site", "state", "head", "runner", "launch", "views", "control")


def nodes(tree, kind):
    return (node for node in ast.walk(tree) if isinstance(node, kind))


def test_imports_make_no_circle_even_inside_functions():
    def imported_by(tree):
        yield from (alias.name for node in nodes(tree, ast.Import) for alias in node.names)
        for node in nodes(tree, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)

    imports = {name: set(imported_by(tree)) & MODULES.keys() for name, tree in MODULES.items()}
    assert set(TopologicalSorter(imports).static_order()) == MODULES.keys()


def test_no_class_name_has_two_meanings():
    homes = defaultdict(list)
    for module, tree in MODULES.items():
        for node in nodes(tree, ast.ClassDef):
            homes[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_the_engine_compares_no_name_of_a_backend_or_front_end():
    names = {"fork", "slurm", "dask", "flowir", "steps", "branching"}
    found = [
        f"{module}:{comparison.lineno}"
        for module, tree in MODULES.items()
        if module.startswith(tuple(f"hpcflow.{package}" for package in ENGINE)) and ".migration" not in module
        for comparison in nodes(tree, ast.Compare)
        if any(constant.value in names for constant in nodes(comparison, ast.Constant))
    ]
    assert found == []
