"""Imports from the copy of the user's code.

Modules keep the user's own paths, so `__file__`, data files beside them and tracebacks are as they
would be without the copy. Only the text comes from it.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from hpcflow.errors import HpcflowError, InputError, Problem
from hpcflow.usercode.sources import Sources, saved_sources

SCRIPT = "__workflow__"  # the script's `__name__`, unless Python itself ran it
_SEEDING = rb"(?m)^\w.*(?:seed\(|(?:default_rng|Random|RandomState)\(\))"


class EndOfScript(BaseException):
    """Raised by a script that would start a run while it is being imported. The rest of it is skipped."""


class _CopyLoader(SourceFileLoader):
    source: bytes

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self.source, self.path, "exec", dont_inherit=True)


class Code:
    """The user's code in this process. It is also the finder that serves the copy to `import`."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.script: ModuleType | None = None
        self.importing = False  # the script's top level is running
        self.launched: object = None  # what it would have run, had it not been stopped by EndOfScript
        self.root = ""  # the instance that a worker has opened it for
        self.directory = ""  # the launch directory, or the instance if this host has none

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        found = PathFinder.find_spec(name, path)
        # A module that was deleted or moved since the launch is still in the copy.
        file = found.origin if found and found.origin else self.sources.find_module(name)
        file = file and os.path.abspath(file)
        return self._spec(name, file) if file in self.sources.files else None

    def _spec(self, name: str, file: str) -> ModuleSpec:
        loader = _CopyLoader(name, file)
        loader.source = self.sources.files[file]
        spec = ModuleSpec(name, loader, origin=file)
        spec.has_location = True
        if file.endswith("/__init__.py"):
            spec.submodule_search_locations = [os.path.dirname(file)]
        return spec

    def run_script(self) -> ModuleType:
        sources = self.sources
        module = sys.modules[SCRIPT] = ModuleType(SCRIPT)
        module.__file__, module.__package__ = sources.script, sources.package or None
        self._run(sources.files[sources.script], module)
        self.script = module
        return module

    def run_guard(self) -> None:
        """Run what the imported script has under `if __name__ == "__main__":`."""
        import ast

        from hpcflow.usercode.definitions import is_main_guard

        assert self.script
        top = ast.parse(self.sources.files[self.sources.script]).body
        body = [
            each for node in top if isinstance(node, ast.If) and is_main_guard(node) for each in node.body
        ]
        self._run(ast.Module(body, []), self.script)

    def _run(self, source: Any, module: ModuleType) -> None:
        path = self.sources.script
        self.importing = True
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except EndOfScript:
            pass
        except HpcflowError:
            raise
        except (Exception, SystemExit) as error:
            from hpcflow.usercode.tracebacks import user_traceback

            raise InputError(Problem(f"cannot be imported.\n{user_traceback(error)}", where=path)) from None
        finally:
            self.importing = False

    @cached_property
    def guarded(self) -> set[bytes]:
        """Names defined under `if __name__ == "__main__":`, which a worker does not run."""
        source = self.sources.files.get(self.sources.script, b"")
        guard = re.search(rb"(?ms)^if\W+__name__\W+__main__.*", source)
        return set(re.findall(rb"(?m)^[ \t]+(?:class|def) +(\w+)", guard[0])) if guard else set()


_active: Code | None = None


def active_code() -> Code | None:
    return _active


def activate(sources: Sources, script: ModuleType | None = None) -> Code:
    """Serve later imports from `sources`. `script` is the module, if Python has run it already."""
    global _active
    if _active:
        sys.meta_path.remove(_active)
        for name, module in list(sys.modules.items()):
            if (
                name != "__main__"
                and getattr(module, "__dict__", {}).get("__file__") in _active.sources.files
            ):
                del sys.modules[name]
    _active = Code(sources)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _active)
    if sources.folder not in sys.path[:1]:
        sys.path.insert(0, sources.folder)
    sys.path += [root for root in sources.roots if root not in sys.path]
    if script:
        _active.script = sys.modules[SCRIPT] = script
    return _active


def import_script(sources: Sources) -> ModuleType:
    """Run the script's top level, but not as `__main__`. A mistake in it raises InputError."""
    return activate(sources).run_script()


def open_code(root: str) -> Code:
    """Make an instance's code importable in a worker. Call it before unpacking; it is free after once.

    The first call changes into the launch directory, where the script's top level expects to run.
    """
    code = _active
    if code and code.root == root:
        return code
    sources = saved_sources(root)
    directory = sources.cwd if os.path.isdir(sources.cwd) else root
    os.chdir(directory)
    # A worker that was forked from the launching process has imported it all already. But it must not
    # draw the same random numbers as the other workers, unless the script asks for that.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if (
        not code
        or code.sources != sources
        or any(re.search(_SEEDING, text) for text in sources.files.values())
    ):
        code = activate(sources)
    if sources.script:
        sys.modules["__main__"] = code.script or code.run_script()
    code.root, code.directory = root, directory
    return code


def is_importable(definition: object) -> bool:
    """Whether another process can find this function or class by its name."""
    module_name = getattr(definition, "__module__", None) or ""
    parts = getattr(definition, "__qualname__", "").split(".")
    found: object = sys.modules.get(module_name)
    if module_name in ("__main__", SCRIPT) and not (
        _active and _active.sources.script and parts[0].encode() not in _active.guarded
    ):
        return False
    for part in parts:
        found = getattr(found, part, None)
    return found is definition
