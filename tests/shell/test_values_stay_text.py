"""Both ways of putting a value into a script, in nested contexts, with real shells as the oracle."""

import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcflow.shell.interpolation import FilledScript, HoleValue
from hpcflow.shell.lexer import HOLE
from hpcflow.shell.template import FieldValue, UnsafeValue, fill_fields
from hpcflow.util.errors import HpcflowError

SPECIAL = ["$(echo ran)", "`echo ran`", "; echo ran", "/*", "$HOME", *"'\"\\#&)}é \n\tx"]
values = st.lists(st.sampled_from(SPECIAL), max_size=6).map("".join)

# Each of these prints the value at @, in angle brackets.
PRINTS = [
    "printf %s \\<@\\>",
    "printf %s '<@>'",
    'printf %s "<@>"',
    'x=@; printf %s "<$x>"',
    "head -c -1 <<END\n<@>\nEND\n:",
    "head -c -1 <<'END'\n<@>\nEND\n:",
    "head -c -1 <<END-1!\n<@>\nEND-1!\n:",
]
# Each of these prints what the script at SCRIPT prints.
WRAPPERS = [
    'printf %s "$(:; SCRIPT)"',
    'y=$(:; SCRIPT); printf %s "$y"',
    "(:; SCRIPT)",
    "if :; then SCRIPT; fi",
    "# it's @\nSCRIPT",
    ": $((1 << (2 * (1 + 1)))) \"it's\" '\"' ${#PATH}; SCRIPT",
    ": <<'OTHER'\nit's\nOTHER\nSCRIPT",
]
BASH_WRAPPERS = [": $'\\''; SCRIPT", "[[ a =~ ^(#|a) ]] && SCRIPT", ": `# it's`; SCRIPT"]
READ_TWICE = ["eval", "sh -c", "bash -ec"]


def wrapped(script, wrappers):
    for wrapper in wrappers:
        if wrapper in READ_TWICE:
            script = f"{wrapper} {shlex.quote(script)}"
        else:
            script = wrapper.replace("SCRIPT", script)
    return script


def scripts(wrappers):
    return st.builds(wrapped, st.sampled_from(PRINTS), st.lists(st.sampled_from(wrappers), max_size=3))


def through_variables(script, value):
    return FilledScript(script.replace("@", HOLE), [HoleValue.whole(value)] * script.count("@")).text()


def quoted_in_place(script, value):
    first, *rest = script.split("@")
    return fill_fields([first, *(part for text in rest for part in (FieldValue("x", [value]), text))])


def printed(shell, script):
    return subprocess.run([shell, "-c", script], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("shell", ["bash", "sh"])
@settings(max_examples=200)
@given(scripts(WRAPPERS + READ_TWICE), values)
def test_through_variables(shell, script, value):
    assert printed(shell, through_variables(script, value)) == f"<{value}>"


@pytest.mark.parametrize("script", ["trap 'printf %s \"<@>\"' EXIT", "y=`printf %s '<@>'`; printf %s \"$y\""])
@settings(max_examples=30)
@given(values)
def test_through_variables_in_a_trap_and_in_backticks(script, value):
    assert printed("bash", through_variables(script, value)) == f"<{value}>"


@settings(max_examples=200)
@given(scripts(WRAPPERS + BASH_WRAPPERS), values)
def test_quoted_in_place(script, value):
    assert printed("bash", quoted_in_place(script, value)) == f"<{value}>"


@pytest.mark.parametrize("fill", [through_variables, quoted_in_place])
@pytest.mark.parametrize("script", ["echo $((@))", "((@ > 1)) && echo 12", "cat <<'END'\n@\nEND"])
def test_a_value_is_refused_where_it_could_run(fill, script):
    assert printed("bash", fill(script, "12")) == "12\n"
    with pytest.raises((HpcflowError, UnsafeValue)):
        fill(script, "a[$(echo ran)]\nEND")


def test_an_empty_value_does_not_hide_a_comment():
    script = fill_fields(["echo a ", FieldValue("x", []), "# ", FieldValue("y", ["\necho ran"])])
    assert printed("bash", script) == "a\n"
