"""A script's `if __name__ == "__main__":`."""

from __future__ import annotations

import ast

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _tested_names(tree: ast.AST) -> list[ast.Name]:
    tests = (node for node in ast.walk(tree) if isinstance(node, ast.Compare))
    sides = (side for test in tests for side in (test.left, *test.comparators))
    return [side for side in sides if isinstance(side, ast.Name) and side.id == "__name__"]


def is_main_guard(node: ast.If) -> bool:
    return bool(_tested_names(node.test)) and "Not" not in ast.dump(node.test)


def without_main_guards(script: ast.Module) -> ast.Module:
    """The script, with every comparison of `__name__` made with `__file__` instead."""
    for name in _tested_names(script):
        name.id = "__file__"
    return script


def only_main_guards(script: ast.Module) -> ast.Module:
    return ast.Module([node for node in script.body if isinstance(node, ast.If) and is_main_guard(node)], [])


def defined_in(tree: ast.AST) -> set[str]:
    if isinstance(tree, DEFINITIONS):
        return {tree.name}
    return {name for node in ast.iter_child_nodes(tree) for name in defined_in(node)}
