"""The manual's examples run as printed, and its links lead somewhere."""

import re
import shutil

import pytest

from hpcflow.site.loading import read_site
from support import REPOSITORY

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def follow(user, page):
    """Write the page's files and run its shell lines, in order. Returns all that they print."""
    printed = ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL):
        if name := re.match(r"# file: (\S+)", text):
            user.write(name[1], text)
        elif language == "sh":
            done = user.run("bash", "-ec", text)
            printed += done.stdout + done.stderr
    return printed


def test_the_tutorial(user, slurm):
    user.env.update(slurm.env, XDG_CONFIG_HOME=str(user.folder / "config"))
    printed = follow(user, "docs/tutorial.md")
    assert printed.count("pi is about 3.1") >= 4
    assert "31/31 done" in printed
    assert "501/501 done" in printed
    assert re.search(r'"job":"\d+_\d+"', printed)


def test_the_example_backend(user):
    shutil.copytree(REPOSITORY / "examples/sum-numbers", user.folder / "examples/sum-numbers")
    printed = follow(user, "docs/backends.md")
    assert "9/9 done" in printed
    assert "-q workq -l select=1:ncpus=1:scratch=1073741824b -m n -W group_list=chem" in printed


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)


def test_the_first_example_of_steps(user):
    user.write("square.py", blocks("steps.md", "python")[0])
    assert "Result is 81." in user.run("python", "square.py", "run", "--num", 3).stdout


@pytest.mark.parametrize("page", ["sites.md", "cluster.md", "mpi.md", "containers.md", "software.md"])
def test_the_site_files_in_the_manual_are_valid(user, page):
    for text in blocks(page, "yaml"):
        assert read_site(str(user.write("example.yaml", text))).name


def test_the_command_reference_is_current(user):
    printed = user.run(REPOSITORY / "tools/command-reference").stdout
    assert printed == (REPOSITORY / "docs/commands.md").read_text(), "run tools/command-reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
