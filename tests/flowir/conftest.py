import pytest

from hpcflow.flowir.front_end import load
from hpcflow.graph.front_end import Request
from hpcflow.util.errors import InputError


class Author:
    """Writes the package `pkg` in a user's folder."""

    def __init__(self, user):
        self.user = user

    def write(self, workflow, files=()):
        self.user.write("pkg/conf/flowir_package.yaml", workflow)
        for name, text in dict(files).items():
            self.user.write(f"pkg/{name}", text)
        return self

    def load(self, **options):
        return load(Request(source="pkg", cwd=str(self.user.folder), **options))

    def plan(self, **options):
        return self.load(**options).plan()["components"]

    def arguments(self, **options):
        return {name: task["arguments"] for name, task in self.plan(**options).items()}

    def refusal(self, **options):
        with pytest.raises(InputError) as caught:
            self.load(**options).check()
        return str(caught.value)

    def submit(self, *args, expect=0):
        return self.user.submit("pkg", *args, expect=expect)

    def stdout(self, name, stage=0):
        return self.user.read(f"stages/stage{stage}/{name}/out.stdout")

    def states(self):
        return {name: row["state"] for name, row in self.user.tasks().items()}


@pytest.fixture
def author(user):
    return Author(user)
