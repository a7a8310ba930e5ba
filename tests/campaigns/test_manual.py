"""The manual shows the examples as they are, and its own example runs."""

import json
import re

import pytest

from support import REPOSITORY

SCREEN = 50  # lines


def python_blocks(page):
    return re.findall(r"```python\n(.*?)\n```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)


def workflow(example):
    text = (REPOSITORY / "examples" / example).read_text()
    if example.endswith(".ipynb"):
        return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"])
    return text


@pytest.mark.parametrize(
    ("example", "blocks"),
    [("sweep/sweep.py", [0]), ("samples/pipeline.py", [1]), ("search/search.ipynb", [2, 3, 4])],
)
def test_a_campaign_is_shown_as_it_is(example, blocks):
    shown = [python_blocks("campaigns.md")[number] for number in blocks]
    assert all(block in workflow(example) for block in shown)
    assert sum(len(block.splitlines()) for block in shown) <= SCREEN


def test_the_example_for_notebooks(user):
    user.run("python", user.write("example.py", python_blocks("notebooks.md")[0]))
