"""What the lexer finds in a script, and where the MPI launcher goes."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcflow.shell.launcher import with_launcher
from hpcflow.shell.lexer import HOLE, ShellScript, is_shell_word
from hpcflow.util.errors import HpcflowError

TOKENS = ["a", " ", "'", '"', "\\", "$", "$(", "$((", "(", ")", "`", "${", "}", "$'", "#", "\n", ";", HOLE]


@pytest.mark.parametrize(
    ("text", "quoting"),
    [
        ("a @ '@' \"@\" $((@)) # @", ["bare", "single", "double", "arithmetic", "comment"]),
        ("\"$(a @ '@') @\" a#@ \\'@", ["bare", "single", "double", "bare", "bare"]),
        ("a <<A <<'B' @\n@ $(b @)\nA\n$(b @)\nB\n@", ["bare", "document", "bare", "verbatim", "bare"]),
        ("a <<A\n\tA\n@\nA\nb <<-A\n\tA\n@", ["document", "bare"]),
        ('a <<A-B!\n@\nA-B!\nb <<"$A"\n@\n$A\n@', ["document", "verbatim", "bare"]),
        ("a $((1 << 2)) <<< b\n@", ["bare"]),
    ],
)
def test_the_quoting_of_holes(text, quoting):
    assert [hole.quoting for hole in ShellScript(text.replace("@", HOLE)).holes] == quoting


@pytest.mark.parametrize(
    ("text", "in_sh", "in_bash"),
    [
        ("a \"$(b '", ["'", "$(", '"'], ["'", "$(", '"']),
        ("a $'\\'", [], ["$'"]),
        ('a "${b:-', ['"'], ["${", '"']),
        ("a `# b` ", ["#", "`"], []),
        ("[[ a =~ (#", ["#"], ["("]),
        ("a <<A\n$(b '\nA\n", [], []),
    ],
)
def test_what_is_open_where_a_script_stops(text, in_sh, in_bash):
    assert list(ShellScript(text + HOLE).holes[0].inside[::-1]) == in_sh
    assert list(ShellScript(text + HOLE, bash=True).holes[0].inside[::-1]) == in_bash


@given(st.lists(st.sampled_from([*TOKENS, "<<A\n", "\nA\n"])).map("".join), st.booleans())
def test_any_text_is_read_and_no_hole_is_missed(text, bash):
    text = text[:40]  # within the limit on nesting
    script = ShellScript(text, bash=bash)
    assert script.holes == [piece for piece in script.pieces if not isinstance(piece, str)]
    assert len(script.holes) == text.count(HOLE)


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["a", " ", "'", '"', "\\'", '\\"', "\\ ", "\\\\", "\\\n", "#", "é"])).map(
        "".join
    )
)
def test_the_words_of_a_plain_script_are_those_of_bash(text):
    script = ShellScript(line := f"printf '[%s]' start {text}")
    if script.plain:
        words = "".join(f"[{word.text}]" for word in script.commands[0][2:])
        assert subprocess.run(["bash", "-c", line], capture_output=True, text=True).stdout == words


@pytest.mark.parametrize("opener", ["$(", "${a:-", '"$(', "<(", "a=(", "$["])
def test_deep_nesting_is_an_error_and_no_traceback(opener):
    with pytest.raises(HpcflowError, match="nest"):
        ShellScript(opener * 5000, bash=True)


def test_shell_words_are_told_from_programs():
    assert all(map(is_shell_word, ["cd", "if", "A=1", "(a", "$(a", "[["]))
    assert not any(map(is_shell_word, ["cdo", "iffy", "bin/a", "$HOME/a", "echo"]))


@pytest.mark.parametrize("line", ["a {x} > log 2>&1", "a 'b; c' \\; \"d | mpirun e\"", 'a "$(b "c|d")"'])
def test_the_launcher_goes_before_one_simple_command(line):
    assert with_launcher(line, "Step", "") == f"{{launcher}} {line}"


@pytest.mark.parametrize("line", ["a | b", "A=1 b", "a $(b; c)", "a &", "# it's\na 'b'"])
def test_other_lines_must_place_the_launcher(line):
    with pytest.raises(HpcflowError, match="does not show which program"):
        with_launcher(line, "Step", "")
    assert with_launcher(own := f"{line}\nmpirun a", "Step", "") == own
