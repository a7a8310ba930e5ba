"""Unpacking an instance's values in a process that has code of its own, such as a notebook's."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

from hpcflow.pytask.importing import UserCode, activated, working_in
from hpcflow.pytask.sources import saved_sources


@contextlib.contextmanager
def visiting(root: str) -> Iterator[None]:
    """Make an instance's code importable within this context, and restore the process's own afterwards."""
    with _keeping_own_classes(), activated(saved_sources(root)) as code:
        if code.sources.script:
            sys.modules["__main__"] = _script_on_demand(code)
        yield


def _script_on_demand(code: UserCode) -> ModuleType:
    """A stand-in for `__main__`, which runs the script only if a value needs one of its classes."""

    def look_up(name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        with working_in(code.sources.cwd):
            return getattr(code.script or code.run_script(), name)

    module = ModuleType("__main__")
    vars(module)["__getattr__"] = look_up
    return module


@contextlib.contextmanager
def _keeping_own_classes() -> Iterator[None]:
    """Restore the methods of the classes that this process's `__main__` defines.

    When cloudpickle loads a class that it once sent, it gives the original copies of its methods, which
    see the globals of that time.
    """
    defined = [each for each in vars(sys.modules["__main__"]).values() if isinstance(each, type)]
    before = [(each, dict(vars(each))) for each in defined if each.__module__ == "__main__"]
    try:
        yield
    finally:
        for each, members in before:
            for name, member in members.items():
                if vars(each).get(name) is not member:
                    setattr(each, name, member)
