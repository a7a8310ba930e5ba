"""The step: what a user subclasses, and how a worker runs one."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

from hpcflow.graph.context import Context
from hpcflow.graph.outcomes import Outcome
from hpcflow.graph.resources import Resources
from hpcflow.graph.values import Value
from hpcflow.pytask.importing import open_code
from hpcflow.pytask.pickling import Unsendable
from hpcflow.steps.calls import decode_call, find_step, template_of
from hpcflow.steps.config import Config, saved_config
from hpcflow.steps.execution import Execution, current, perform
from hpcflow.steps.fields import fields_of
from hpcflow.steps.types import is_optional, with_files
from hpcflow.util.errors import HpcflowError

if TYPE_CHECKING:
    from hpcflow.steps.file import File


class Step:
    """A unit of work. Declare `Input`s and `Output`s in a subclass, and define `execute`.

    Calling the class inside a running step queues a child and returns at once. The child's outputs are
    promises, which wait only when their value is needed. The name must be unique among siblings.
    """

    resources: ClassVar[Resources] = Resources()
    max_running: ClassVar[int] = 0  # the most steps of this class that run at once; 0 is no limit

    name_: str
    full_name_: str  # like "main.Square1"
    _execution_: Execution | None = None  # set in the process that runs it
    _spawns_: ClassVar[bool] = False

    def __init__(self, name_: object = None, *, resources_: Resources | None = None, **inputs: Any) -> None:
        parent = current()
        template = template_of(parent.root, type(self))
        if inputs.keys() != template.inputs.keys():
            template.complete(inputs)
        if resources_ is not None and not isinstance(resources_, Resources):
            raise TypeError(f"resources_ must be Resources(...), but is {type(resources_).__name__}.")
        name = type(self).__name__ if name_ is None else str(name_)
        if not name.isprintable():
            name = repr(name)[1:-1]
        full_name = parent.name_child(name)
        try:
            parent.create(template.group(full_name, name, inputs, resources_, parent))
        except BaseException:
            parent.release_name(name, full_name)
            raise
        parent.note_child(type(self), full_name)
        for output in template.products:
            parent.products.add((full_name, output))
        self.__dict__.update(inputs, name_=name, full_name_=full_name)

    def execute(self) -> None:
        """Read the inputs and assign the outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define execute(self).")

    @property
    def config_(self) -> Config:
        """The settings in the `configs` folder beside the script."""
        return saved_config(current().root)

    @property
    def folder_(self) -> File:
        """This step's own folder in the instance, for the files that it makes."""
        from hpcflow.steps.file import File

        if self._execution_ is None:
            raise AttributeError(f"Only {self.full_name_} itself has its folder_. Have it output a File.")
        here = os.getcwd()
        self._execution_.ctx.enter()
        os.chdir(here)
        return File(self._execution_.ctx.folder)

    @property
    def checkpoint_(self) -> File:
        """A folder that survives this step's attempts. New code or inputs start with an empty one."""
        from hpcflow.steps.file import File

        if self._execution_ is None:
            raise AttributeError(f"Only {self.full_name_} itself has its checkpoint_.")
        return File(self._execution_.ctx.checkpoint())

    @property
    def comm(self) -> Any:
        """mpi4py's communicator of this step's ranks. The outputs and children of rank 0 count."""
        return current().ctx.communicator()

    def cancel_(self) -> None:
        """Stop this child, its descendants and what needs its outputs. The run can still succeed."""
        if self._execution_:
            raise RuntimeError("A step cannot cancel itself: return from execute(), or raise.")
        current().cancel(self.full_name_)

    def _sent_as_(self) -> object:
        raise Unsendable(f"{self.full_name_} is a step. Pass one of its outputs")

    @classmethod
    def _products_(cls) -> list[str]:
        """Its outputs that are files which a program writes. Consumers wait for the step to end."""
        return []


def run(ctx: Context) -> Outcome | None:
    """The entry of every step."""
    return perform(ctx, _execute)


def _execute(execution: Execution) -> Outcome | None:
    ctx = execution.ctx
    call = decode_call(ctx.group.payload)
    step_class = find_step(ctx.root, call.step)
    inputs, outputs = fields_of(step_class)
    step = object.__new__(step_class)
    state = step.__dict__
    state.update(name_=call.name, full_name_=ctx.name, _execution_=execution)
    for name, given in call.inputs.items():
        field = inputs[name]
        value = execution.load_input(given) if isinstance(given, (tuple, Value)) else given
        if type(value) is not field.type:
            field.check(ctx.name, value)
            value = with_files(field.type, value) if field.prepares else value
        state[name] = value
    _show_logging(ctx.root)
    step.execute()
    if len(execution.outputs) < len(outputs) and not ctx.rank:
        unset = [name for name in outputs if name not in execution.outputs]
        for name in unset:
            if is_optional(outputs[name].type):
                setattr(step, name, None)
        if unset := [name for name in unset if name not in execution.outputs]:
            raise HpcflowError(
                f"{ctx.name} returned without assigning its output {', '.join(map(repr, unset))}.\n"
                f"  Assign self.{unset[0]} in execute(), or declare it Optional."
            )
    return None


@lru_cache(maxsize=1)
def _show_logging(root: str) -> None:
    """Let `logging.info` through, as Freyja does, unless the user has set logging up."""
    if "logging" in sys.modules or any(b"logging" in text for text in open_code(root).sources.texts.values()):
        import logging

        if not logging.root.handlers and logging.root.level == logging.WARNING and logging.lastResort:
            logging.root.setLevel(logging.INFO)
            logging.lastResort.setLevel(logging.NOTSET)
