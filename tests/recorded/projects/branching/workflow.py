"""A branching workflow that puts each kind of hpcflow object into a value, a payload or a fingerprint."""

import os
from pathlib import Path

from hold import hold

import hpcflow.branching as tb

HERE = os.path.dirname(os.path.abspath(__file__))


class Encoded:
    def __init__(self, x):
        self.x = x

    def __repr__(self):
        return f"Encoded({self.x})"

    def tb_encode(self):
        return {"x": self.x}

    @classmethod
    def tb_decode(cls, data):
        return cls(data["x"])


def echo(x):
    return x


def write(text):
    Path("out.txt").write_text(text)
    return {"file": Path("out.txt"), "sizes": [len(text), 2]}


def held(x):
    hold(HERE)
    return x


def local_workflow(offset):
    """Its class cannot be imported, and is sent whole."""

    @tb.workflow
    class Local:
        x = tb.var()
        y = tb.var(default=2)

        @tb.branch("entry", loop=True, max_visits=5)
        @tb._if(true="entry", false="end")
        @tb.task(resources=tb.Resources(time="5m"))
        def again(self):
            return tb.node(lambda n: (n + 1) % 3, n=self.Phi(default=0, entry=self.again))

        @tb.branch("end")
        @tb.define
        def total(self):
            return [self.x, self.y, offset]

        @tb.branch("end")
        @tb.task
        def bound(self):
            return tb.node(self.scaled, x=self.y)

        def scaled(self, x):
            return x * offset

    return Local


@tb.workflow
class Box:
    x = tb.var()

    @tb.task
    def inner(self):
        return tb.node(echo, x=self.x)


@tb.dynamical_workflow_generator_task
def items(sizes):
    first = Box(x=Encoded(sizes[0]))
    yield "first", first
    yield "second", Box(x={"from": first.inner})
    yield "local", local_workflow(7)(x=first.inner.x)
    yield (
        "node",
        tb.node(lambda x: tb.checkpoint().is_dir() and x, x=3).with_resources(tb.Resources(time="1m")),
    )


@tb.workflow
class Main:
    text = tb.var(default="abc")
    other = tb.var()

    @tb.task
    def written(self):
        return tb.node(write, text=self.text)

    @tb.define
    def defined(self):
        return {"name": self.written["file"].name.upper(), "other": self.other, "needs": tb.Resources(cpus=2)}

    @tb.task
    def described(self):
        return tb.node(lambda node: node.label, node=tb.node(echo, x=Encoded(1)))

    @tb.subworkflow
    def box(self):
        return Box(x=(self.written["sizes"][0], Encoded(2)))

    @tb.jump("later")
    @tb.dynamical_workflow_generator({"all": "**"})
    def each(self):
        return tb.node(items, sizes=self.written["sizes"])

    @tb.branch("later")
    @tb._if({3: "last"})
    @tb.task
    def gate(self):
        return tb.node(held, x=self.box.inner[0])

    @tb.branch("last")
    @tb.task
    def result(self):
        return tb.node(echo, x=[self.each.all, self.defined, self.written, self.described])


def workflow(runner):
    local = runner.with_subdirectory("a").run_workflow(local_workflow(1)(x=Encoded(0)))
    runner.run_workflow(Main(other=local.total))
