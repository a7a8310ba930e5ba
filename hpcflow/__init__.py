"""hpcflow: workflows on a laptop or a cluster, with only a scheduler and a shared filesystem."""

# Every command and runner imports this file, so it imports nothing until a name is asked for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from enum import Enum as Enum
    from typing import Dict as Dict  # noqa: UP035
    from typing import List as List  # noqa: UP035
    from typing import Optional as Optional

    from hpcflow.cli.automation import Automation as Automation
    from hpcflow.control.api import Run as Run
    from hpcflow.control.api import RunFailed as RunFailed
    from hpcflow.control.api import open as open
    from hpcflow.control.api import submit as submit
    from hpcflow.graph.resources import Resources as Resources
    from hpcflow.graph.resources import Software as Software
    from hpcflow.steps.command import Command as Command
    from hpcflow.steps.execution import StepFailed as StepFailed
    from hpcflow.steps.fields import Input as Input
    from hpcflow.steps.fields import Output as Output
    from hpcflow.steps.file import File as File
    from hpcflow.steps.file import publish as publish
    from hpcflow.steps.package import Package as Package
    from hpcflow.steps.step import Step as Step
    from hpcflow.steps.types import Type as Type
    from hpcflow.steps.waiting import as_completed as as_completed
    from hpcflow.steps.waiting import gather as gather
    from hpcflow.steps.waiting import wait as wait
    from hpcflow.util.errors import InputError as InputError
else:
    _HOMES = {
        "Automation": "hpcflow.cli.automation",
        "Command": "hpcflow.steps.command",
        "Dict": "hpcflow.steps.types",
        "Enum": "enum",
        "File": "hpcflow.steps.file",
        "Input": "hpcflow.steps.fields",
        "List": "hpcflow.steps.types",
        "Optional": "hpcflow.steps.types",
        "Output": "hpcflow.steps.fields",
        "Package": "hpcflow.steps.package",
        "Resources": "hpcflow.graph.resources",
        "Software": "hpcflow.graph.resources",
        "Step": "hpcflow.steps.step",
        "StepFailed": "hpcflow.steps.execution",
        "Type": "hpcflow.steps.types",
        "as_completed": "hpcflow.steps.waiting",
        "gather": "hpcflow.steps.waiting",
        "publish": "hpcflow.steps.file",
        "wait": "hpcflow.steps.waiting",
    }
    __all__ = list(_HOMES)
    # Not for `import *`: it would hide Python's own `open`, and cost every worker these imports.
    _HOMES |= dict.fromkeys(["Run", "RunFailed", "open", "submit"], "hpcflow.control.api")
    _HOMES["InputError"] = "hpcflow.util.errors"

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'hpcflow' has no attribute {name!r}")
        value = globals()[name] = getattr(__import__(_HOMES[name], fromlist=[name]), name)
        return value

    def __dir__():
        return sorted({*globals(), *_HOMES})
