"""A value in a Command's line is text or is refused, wherever it stands. Bash is the oracle."""

import os
import subprocess
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcflow.shell.template import FieldValue, UnsafeValue, fill_fields

RUN = "$(touch ran)"
SUBSCRIPT = f"a[{RUN}]"
NEW_LINE = "\ntouch ran #"
NEW_COMMAND = ";touch ran #"


def filled(template, value):
    """The template, with the value in place of each @."""
    first, *rest = template.split("@")
    return fill_fields([first, *(part for text in rest for part in (FieldValue("x", [value]), text))])


def printed(script):
    """What bash prints for a script, in which no value may have been run."""
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(["bash", "-c", script], cwd=folder, input="", capture_output=True, text=True)
        assert not os.path.exists(f"{folder}/ran"), script
    return done.stdout


@pytest.mark.parametrize(
    ("template", "value", "output"),
    [
        ("cat <<E\n\\@\nE", RUN, "\\@"),
        ("cat <<E\n\\\\\\@\nE", "`touch ran`", "\\\\@"),
        ("cat <<E\n\\@\nE", "", "\\"),
        ("cat <<E\n$@\nE", "(touch ran)", "$@"),
        ("cat <<E\n$@(echo)\nE", "", "$(echo)"),
        ("cat <<E\n$(case a in a) echo b;; esac) $((1 + 1)) `echo c` @\nE", RUN, "b 2 c @"),
        ("(# @\necho a)", NEW_LINE, "a"),
        ("case a in a)# @\necho a;; esac", NEW_LINE, "a"),
        (": |# it's\necho @", NEW_COMMAND, "@"),
        ("[[ a =~ ( #@) ]]; echo a", RUN, "a"),
        ("[[ a == +(b| #@) ]]; echo a", RUN, "a"),
        ("a[1<<2]=1\necho @", NEW_COMMAND, "@"),
        (": $[1<<2]\necho @", NEW_COMMAND, "@"),
        ("((: ')') | (:)); echo @", NEW_COMMAND, "@"),
    ],
)
def test_a_value_stays_text(template, value, output):
    assert printed(filled(template, value)) == output.replace("@", value) + "\n"


@pytest.mark.parametrize(
    ("template", "value"),
    [
        # In a substitution in a here-document.
        ("cat <<E\n$(echo ')' @)\nE", NEW_LINE + "\n"),
        ("cat <<E\n$(echo \\) @)\nE", NEW_LINE + "\n"),
        ("cat <<E\n\\\\$(echo @)\nE", NEW_LINE + "\n"),
        ("cat <<E\n$(case a in a) echo @;; esac)\nE", NEW_LINE + "\n"),
        # Bash 4 would run these.
        ("cat <<E\n@\nE", "\1" + RUN),
        ("x=$(cat <<E\n@\nE\n)", "\\\n" + RUN),
        ("x=$(cat <<E\n\\\\\n@\nE\n)", RUN),
        ("cat <(a[1 << 2]=3; cat <<'E'\n@\nE\n)", "\ntouch ran\n)"),
        ("cat <(cat <<A <<'B'\nA\n@\nB\n)", "\ntouch ran\n)"),
        ("cat <([[ a == *(a| #) ]] && cat <<'E'\n@\nE\n)", "\ntouch ran\n)"),
        # The value would end its here-document.
        ("cat <<END\n@D\n@\nEND", "touch ran\nEN"),
        ("cat <<END\nE\\\n@\nEND", "ND" + NEW_LINE),
        ("x=$(cat <<END\n@\nEND\n)", "END)" + NEW_LINE),
        ("cat <(cat <<'END'\n@\nEND\n)", "END)" + NEW_LINE),
        ("x=$(case a in a) cat <<END\n@\nEND\nesac)", "END esac)" + NEW_LINE),
        # It is not sure where the template's here-document starts or ends.
        ("x=$(cat <<END\na\nEND); echo @", NEW_COMMAND),
        ("cat <<E\na \\\nE\necho @\nE", RUN),
        ("cat <<E $(\necho @)\nE", NEW_LINE + "\n"),
        ("cat <<$'E'\nE\necho @", NEW_COMMAND),
        ("((cat <<E\nE()\n@\nE\n) | cat)", RUN),
        ("((cat <<E) | cat)\n@\nE", RUN),
        # Nor is it sure where a substitution starts or ends.
        ('echo "$$(echo @)"', RUN),
        ("echo ${PATH#<(echo }; cat <<E\n@\nE\n)@}", NEW_COMMAND + RUN),
        ("echo $\\\n@", "\\'\"" + NEW_COMMAND),
        ("cat <<E\n$\\\n@\nE", "(touch ran)"),
        # Bash expands the text again.
        ("echo $[@]", SUBSCRIPT),
        ("a[@]=1", RUN),
        ("a[ 1 + @ ]+=1", RUN),
        ("a=([@]=1)", RUN),
        ("[[ @ -eq 1 ]]", SUBSCRIPT),
        ("if ! [[ a && !(1 -lt '@') ]]; then :; fi", SUBSCRIPT),
        ("[[ -v @ ]]", SUBSCRIPT),
        ("let n=@", SUBSCRIPT),
        ("echo >& @", RUN),
    ],
)
def test_a_value_is_refused_where_it_would_run(template, value):
    assert filled(template, "12") == template.replace("@", "12")
    with pytest.raises(UnsafeValue):
        filled(template, value)


@pytest.mark.parametrize(
    ("template", "value", "written"),
    [
        ("cat <<E\n\\@ $@\nE", " a", " a"),
        ("cat <<E\n$@ \\\\@ $$@\nE", "$a", "\\$a"),
        ("cat <<END\nEND_TIME=$(date) @\nEND", "END (a)", "END (a)"),
        ("x=$(cat <<END\n@\nEND)", "$a", "\\$a"),
        ("Rscript -e 'x <- c(\\\n(1))'; echo @", "a b", "'a b'"),
        ("cat <<'E'\nx <- c(\\\n(1))\nE\necho @", "a b", "'a b'"),
        ("x=$(case @ in a) :;; esac); echo $(echo in case of) @", "$a", "'$a'"),
        ("declare -A a; a[@]=1; [[ @ -eq 2 ]]; echo >& @", "1 + 1", "'1 + 1'"),
        ("a[1]=@; a=(@ [2]=@); echo a[@] &> @ 2>&1", "$a", "'$a'"),
        ("[[ @ == @ && $(grep -v @ f | perl -ne @) -eq 1 ]]; echo -ne @; [ @ -eq 1 ]", "$a", "'$a'"),
    ],
)
def test_safe_places_that_look_like_those(template, value, written):
    assert filled(template, value) == template.replace("@", written)


# Each of these prints the value at @, in angle brackets.
PRINTS = [
    "echo \\<@\\>",
    "echo '<@>' $'<@>'",
    'echo "<@>"',
    'a=(b @); echo "<${a[1]}>"',
    *(
        f"cat <<{start}\n{before}<{symbol}@>\nEND\n:"
        for start in ("END", "'END'")
        for before in ("", "a \\\n", "$(echo ')') ", "${u:-'}'} ", "it's \"(")
        for symbol in ("", "\\\\", "\\$")
    ),
]
# Each of these runs the script at SCRIPT.
WRAPPERS = [
    'echo "$(:; SCRIPT)"',
    'y=$(:; SCRIPT); echo "$y"',
    'echo "${u:-$(:; SCRIPT)}"',
    "cat <(:; SCRIPT)",
    "cat <<OUTER\n$(:; SCRIPT)\nOUTER\n:",
    "(# it's @\nSCRIPT)",
    "!(# it's @\nSCRIPT)",
    "((:) && SCRIPT )",
    "case a in b|case) ;; a)# it's @\nSCRIPT;; esac",
    "f() { case a in (a) SCRIPT\nesac }; f",
    ": |# it's @\n:; SCRIPT",
    ": <(:)#@ $(:)#@ $((1 << 2)) $[1 << 2] ${#PATH}; a[1 << 2]=@; SCRIPT",
    "[[ a =~ ^(#| #@)|#@|a && a == *(a| #@) ]] && SCRIPT",
    ": <<A <<'B'\n@\nA\nit's @\nB\nSCRIPT",
]
PARTS = [RUN, SUBSCRIPT, "`touch ran`", "(touch ran)", "\ntouch ran\n", "END", *"'\"\\#$()}; \né"]


def nest(script, wrappers):
    for wrapper in wrappers:
        script = wrapper.replace("SCRIPT", script)
    return script


@settings(max_examples=400)
@given(
    st.builds(nest, st.sampled_from(PRINTS), st.lists(st.sampled_from(WRAPPERS), max_size=3, unique=True)),
    st.lists(st.sampled_from(PARTS), max_size=5).map("".join),
)
def test_any_value_prints_as_a_plain_one_does_or_is_refused(template, value):
    try:
        script = filled(template, value)
    except UnsafeValue:
        return
    assert printed(script) == printed(filled(template, "VALUE")).replace("VALUE", value)
