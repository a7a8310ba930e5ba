"""Stands for a notebook, whose classes are sent whole. It starts a run, or with `update` updates that."""

import os
import sys

from hold import hold

import hpcflow
from hpcflow import (
    Command,
    Dict,
    Enum,
    File,
    Input,
    List,
    Optional,
    Output,
    Resources,
    Step,
    StepFailed,
    Type,
    as_completed,
    gather,
    publish,
    wait,
)


class Colour(Enum):
    RED = 1
    BLUE = 2


class Celsius(Type):
    @classmethod
    def _serialize(cls, val):
        return str(val)

    @classmethod
    def _deserialize(cls, val):
        return float(val)


class Echo(Step):
    resources = Resources(time="5m")
    x = Input(object, name="X", description="Anything")
    y = Output(object)

    def execute(self):
        self.y = self.x


class Count(Command):
    reads = Input(File)
    total = Output(File, path="total.txt")
    lines = Output(int)
    command = "wc -l < {reads} | tee {lines} > {total}"
    run_command = Command.execute


class Typed(Step):
    colour = Input(Colour)
    files = Input(List[File])
    table = Input(Dict[str, Celsius])
    maybe = Input(Optional[list[File]])
    summary = Output(str)

    def execute(self):
        # With the package `hpcflow`, these names make cloudpickle import its modules of the same names.
        self.run, self.errors, self.state = hpcflow.File("x").name, self.config_.reference.name, None
        self.summary = f"{self.colour} {[file.name for file in self.files]} {self.table} {self.errors}"


class Hold(Step):
    after = Input(object)
    y = Output(int)

    def execute(self):
        hold(os.getcwd())
        self.y = 1


class Main(Step):
    reads = Input(File)
    wanted = Input(Resources)
    function = Input(object)
    results = Output(dict)

    def execute(self):
        count = Count(reads=self.reads)
        results = {
            "typed": Typed(colour=Colour.RED, files=[count.total], table={"t": 1.5}).summary,
            "wanted": Echo("wanted", x=self.wanted).y,
            "function": Echo("function", x=self.function(2)).y,
            "gathered": gather([count.lines]),
            "completed": [wait(each.y) for each in as_completed([Echo("one", x=1)])],
        }
        publish(count.total, "results")
        try:
            results["late"] = Echo("late", x=[int(Hold(after=results).y), count.total]).y
        except StepFailed:
            raise
        self.results = results


if sys.argv[1:] == ["update"]:
    hpcflow.open("run").update(Main).wait()
else:
    values = {"reference": File("reads.txt"), "reads": File("reads.txt"), "wanted": Resources(cpus=2)}
    hpcflow.submit(Main, values, function=lambda n: File(f"/data/{n}"), instance="run", slots=2).wait()
