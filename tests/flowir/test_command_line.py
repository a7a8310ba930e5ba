"""Arguments, checked against the real shells."""

import json
import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcflow.flowir.run import command_line
from hpcflow.shell.interpolation import HoleValue
from hpcflow.shell.lexer import HOLE
from hpcflow.util.errors import HpcflowError

ROOT = "/data/my run"
ENV = {"PATH": os.environ["PATH"], "TWO": "a b", "INSTANCE_DIR": ROOT}
SHOW = "'[%s]' start "
SPECIAL = [
    "$(echo ran)",
    "`echo ran`",
    "; echo ran",
    "/*",
    "'",
    '"',
    "\\",
    "$TWO",
    "%(v)s",
    "#",
    "&",
    "é",
    ")",
]
hostile = st.lists(st.sampled_from([*SPECIAL, " ", "\n", "\t", "x", "2", "-"]), max_size=6).map("".join)


def argv_of(arguments, *texts, expands=False):
    arguments, data = arguments.replace("@", HOLE), [command_line.split_text(text, ROOT) for text in texts]
    if expands:
        arguments, data = command_line.expand(arguments, data, ENV, ROOT)
    return command_line.argv_of("/usr/bin/printf", arguments, data)


def printed(argv):
    return subprocess.run(argv, env=ENV, capture_output=True, text=True).stdout


def shown(*words):
    return "".join(f"[{word}]" for word in ("start", *words))


@settings(max_examples=40)
@given(hostile, st.booleans(), st.sampled_from(["", " | cat"]))
def test_unquoted_data_is_split_and_nothing_more(text, expands, tail):
    assert printed(argv_of(f"{SHOW}@{tail}", text, expands=expands)) == shown(*text.split())


@pytest.mark.parametrize(
    ("written", "expands"),
    [
        ("'<@>'", False),
        ('"<@>"', False),
        ("'<@>' | cat", True),
        ('\\"<@>\\" | cat', True),
        ('"$(printf %s "<@>")"', False),
        ("\"`printf %s '<@>'`\"", False),
        ("'$(printf %s '<@>')'", True),
        ('"${UNSET:-<@>}"', False),
        ('"$(cat <<END\n<@>\nEND\n)"', False),
        ("\"$(cat <<'END'\n<@>\nEND\n)\"", False),
        ("""; sh -c 'printf [%s] "<@>"'""", False),
        ("""; bash -o pipefail -ec "printf [%s] '<@>'" """, False),
        ("""; sh -c 'sh -c "printf [%s] \\"<@>\\""'""", False),
        ("""; eval 'printf [%s] "<@>"'""", False),
        ("""; eval printf [%s] '"<@>"' 2> /dev/null""", False),
        ("""; trap 'printf [%s] "<@>"' EXIT""", False),
        ("""; SHELL=sh; $SHELL -c 'printf [%s] "<@>"'""", False),
        ('; x=@; printf [%s] "<$x>"', False),
    ],
)
@settings(max_examples=12)
@given(text=hostile)
def test_quoted_data_arrives_whole(written, expands, text):
    for each in (text, " ".join(SPECIAL)):
        assert printed(argv_of(SHOW + written, each, expands=expands)) == shown(f"<{each}>")


def test_an_inner_shell_splits_unquoted_data():
    argv = argv_of(SHOW + "; sh -c 'printf [%s] @'", "a; echo $TWO")
    assert printed(argv) == shown("a;", "echo", "$TWO")


def test_the_word_eval_as_an_argument_is_only_a_word():
    assert printed(argv_of(SHOW + "eval @", "a;b")) == shown("eval", "a;b")


def test_data_cannot_leave_a_comment_or_a_here_document():
    assert printed(argv_of(SHOW + "# @", "\necho ran")) == shown()
    assert printed(argv_of(SHOW + "; cat <<END\n@\nEND", "END\necho ran")) == shown() + "END\necho ran\n"
    with pytest.raises(HpcflowError, match="ends its here-document"):
        argv_of("; cat <<'END'\n@\nEND", "END\necho ran")


def test_a_number_before_a_redirection_stays_an_argument():
    assert printed(argv_of(SHOW + "@>&1", "2")) == shown("2")


@pytest.mark.parametrize("expands", [False, True])
def test_arithmetic_takes_numbers_only(expands):
    assert printed(argv_of(SHOW + "$((@ * (1 + 1))) @", "21", "*", expands=expands)) == shown("42", "*")
    with pytest.raises(HpcflowError, match="whole number"):
        argv_of("$((@))", "a[$(echo ran)]", expands=expands)


@pytest.mark.parametrize("expands", [False, True])
def test_the_instance_path_is_one_word_wherever_it_comes_from(expands):
    argv = argv_of(SHOW + "$INSTANCE_DIR/a @", f"{ROOT}/b {ROOT}/c", expands=expands)
    assert printed(argv) == shown(*(f"{ROOT}/{name}" for name in "abc"))


@pytest.mark.parametrize("written", ["a 'b c' @", '\\"x y\\" "p q" $TWO @\n', "--in=@/f 100% a#b"])
def test_no_shell_is_used_without_shell_syntax(written, monkeypatch):
    monkeypatch.setattr(subprocess, "run", None)
    assert argv_of(written, "$(x)", expands=True)[0] == "/usr/bin/printf"


tokens = st.sampled_from(
    ["a", " ", "  ", "'", '"', '\\"', "$TWO", "${TWO}", "\\$TWO", "=", "#", "\\ ", "é", "~", "!"]
)


@settings(max_examples=150)
@given(st.lists(tokens, max_size=8).map("".join), st.booleans())
def test_shortcuts_agree_with_two_real_shells(written, expands):
    line = SHOW + written
    if expands:
        first = subprocess.run(
            ["/bin/sh", "-c", f'/bin/echo "{line}"'], env=ENV, capture_output=True, text=True
        )
        if first.returncode:
            with pytest.raises(HpcflowError, match="expandArguments: none"):
                argv_of(line, expands=True)
            return
    expected = printed(["/bin/sh", "-c", f"/usr/bin/printf {first.stdout[:-1] if expands else line}"])
    assert printed(argv_of(line, expands=expands)) == expected


def test_a_line_too_long_for_one_argument_runs_from_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    argv = command_line.argv_of(
        "/bin/echo", f"{HOLE} " * 20_000 + "| wc -w", [HoleValue.whole("/a/long/path")] * 20_000
    )
    assert printed(argv).strip() == "20000"


def test_an_output_too_long_for_the_kernel_says_what_to_do(author):
    workflow = {
        "components": [
            {"name": "Many", "command": {"executable": "seq", "arguments": "1500000"}},
            {
                "name": "Use",
                "command": {"executable": "echo", "arguments": "Many:output"},
                "references": ["Many:output"],
            },
        ]
    }
    stderr = author.write(json.dumps(workflow)).submit(expect=1).stderr
    assert "more than the kernel allows" in stderr
    assert ":link" in stderr


def test_a_launcher_goes_before_the_program_alone():
    argv = command_line.launching_shell("solver", f"{HOLE}; echo after", [HoleValue.whole("a b")])
    assert printed([*argv, "printf", "[%s]"]) == "[solver][a b]after\n"


def test_the_first_pass_sees_the_variables_of_the_job(author):
    author.write("""
        components:
        - name: A
          command: {executable: echo, arguments: "$HPCFLOW_TASK $(echo $HPCFLOW_CPUS)", environment: none}
    """).submit()
    assert author.stdout("A") == "stage0.A 1\n"
