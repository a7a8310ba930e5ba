"""Help, completion and pipes."""

import os

import click
import pytest

from hpcflow.cli.group import cli


def commands(group):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield from commands(command) if isinstance(command, click.Group) else [command]


def test_every_command_has_help_with_an_example(user):
    for command in commands(cli):
        assert command.help, command.name
        assert "Example: " in (command.epilog or ""), command.name
    assert "status" in user.hpcflow("--help").stdout


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("hpcflow sta", ["status"]),
        ("hpcflow ls --state fa", ["failed"]),
        ("hpcflow view stage1.P", [f"stage1.PartialSum{n}" for n in range(3)]),
    ],
)
def test_bash_completes(sums, line, expected):
    script = f"""
        eval "$(hpcflow completion bash)"
        COMP_WORDS=({line}); COMP_CWORD={line.count(" ")}
        _hpcflow_completion hpcflow; echo "${{COMPREPLY[@]}}"
    """
    assert sums.run("bash", "-c", script).stdout.split() == expected


@pytest.mark.parametrize("args", [["ls"], ["ls", "--csv"], ["status"], ["logs", "Work1"], ["ls", "--help"]])
def test_a_closed_pipe_is_met_with_silence(failed, args):
    reader, writer = os.pipe()
    os.close(reader)
    process = failed.start("hpcflow", *args, stdout=writer)
    os.close(writer)
    assert failed.finish(process, expect=None).stderr == ""
