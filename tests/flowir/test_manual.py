"""The workflows in docs/flowir.md run as printed."""

import re

from support import REPOSITORY

BLOCKS = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/flowir.md").read_text(), re.DOTALL)


def block(text):
    return next(each for each in BLOCKS if text in each)


def test_components(author):
    assert "Squares = 0 1 4" in author.write(block("name: Square")).submit().stdout


def test_loops(author):
    seed = "components:\n- {name: Seed, command: {executable: echo, arguments: 20}}\n"
    author.write(seed + block("$import"), {"conf/loop.yaml": block("DoWhile")}).submit()
    assert author.stdout("2#Double", 1) == "160\n"


def test_dsl(user):
    user.submit(user.write("hello.yaml", block("entrypoint")))
    assert user.read("stages/stage0/repeat/out.stdout") == "hello world again\n"
