import textwrap

import pytest

PRELUDE = """\
import os, sys, time
from hpcflow import *

def note(text):
    with open("ledger", "a") as file:
        file.write(f"{text}\\n")

def until(path):
    while not os.path.exists(path):
        time.sleep(0.01)

class Echo(Step):
    x = Input(object)
    y = Output(object)
    def execute(self):
        self.y = self.x

class Fail(Step):
    y = Output(int)
    def execute(self):
        raise ArithmeticError("no good")

"""
LAUNCH = '\n\nif __name__ == "__main__":\n    Automation(Main).run()\n'


class Flow:
    """The user's flow.py, which has a few common steps and runs `Main`."""

    def __init__(self, user):
        self.user = user
        self.path = user.folder / "flow.py"

    def write(self, text):
        self.path.write_text(PRELUDE + textwrap.dedent(text) + LAUNCH)

    def edit(self, old, new):
        assert old in self.path.read_text()
        self.path.write_text(self.path.read_text().replace(old, new))

    def start(self, *args):
        user = self.user
        return user.start("python", "flow.py", "run", "--instance", user.instance, *user.options, *args)

    def run(self, text, *args, expect=0):
        self.write(text)
        return self.user.finish(self.start(*args), expect)

    def resume(self, *args, expect=0):
        """What the steps noted while the run was resumed."""
        (self.user.folder / "ledger").write_text("")
        self.user.hpcflow("resume", self.user.instance, *args, expect=expect)
        return sorted(self.ledger())

    def ledger(self):
        path = self.user.folder / "ledger"
        return path.read_text().splitlines() if path.exists() else []

    def states(self):
        return {name: row["state"] for name, row in self.user.tasks().items()}


@pytest.fixture
def flow(user):
    return Flow(user)
