import pytest

from hpcflow.views.failures import _error_lines, _normalised, last_lines, message_in


def test_the_ending_shows_each_cause_once_with_a_count(failed):
    assert failed.ending.count("no convergence") == 1
    assert "29 more failed the same way" in failed.ending
    assert failed.ending.count("is not a basis set") == 1
    assert "1 more failed the same way: stage0.Work31" in failed.ending
    assert "\x1b" not in failed.ending


def test_status_does_too(failed):
    text = failed.hpcflow("status").stdout
    assert "stage0.Work0 and 29 more failed: exit code 3: stage0.Work0: no convergence" in text
    assert "stage0.Work30 and 1 more failed: exit code 3: <img src=x> is not a basis set" in text


def test_a_child_comes_before_the_parent_that_it_failed(user):
    user.write(
        "nested.py",
        """
        import sys
        from hpcflow import Automation, Output, Step

        class Child(Step):
            value = Output(int)

            def execute(self):
                print("its own words", file=sys.stderr)
                raise KeyError("the cause")

        class Main(Step):
            def execute(self):
                print(Child("child").value)

        if __name__ == "__main__":
            Automation(Main).run()
        """,
    )
    text = user.submit("nested.py", expect=1).stderr
    assert text.index("main.child started") < text.index("its own words") < text.index("main.child failed (")
    assert text.index("error: main.child failed") < text.index("error: main failed")


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("diverged at step 12 (1.5e-3)", "diverged at step   9 (-22.0)", True),
        ("bad pointer 0x7ffe12ab", "bad pointer 0x55dc", True),
        ("cannot relax tin", "cannot relax gold", True),
        ("/run/tin-1a/in.txt is empty", "/run/gold-ff/in.txt is empty", True),
        ("reading benzene\nError: no basis", "reading water\nError: no basis", True),
        ("no basis", "no licence", False),
        ("no basis\nAborted", "no licence\nAborted", False),
        ("Error: no basis\nSee the manual.", "Error: no licence\nSee the manual.", False),
    ],
)
def test_which_messages_are_one_cause(first, second, same):
    tin = _normalised("\n".join(_error_lines(first)), "main.tin", "/run/tin-1a")
    gold = _normalised("\n".join(_error_lines(second)), "main.gold", "/run/gold-ff")
    assert (tin == gold) == same


@pytest.mark.parametrize(
    ("stderr", "message"),
    [
        ("", ""),
        ("Aborted", "Aborted"),
        ("no basis\njob failed", "no basis"),
        ("a\nError: x\nbye", "Error: x"),
    ],
)
def test_the_line_that_gives_the_cause(stderr, message):
    assert message_in(stderr) == message


def test_a_launchers_banner_does_not_hide_the_programs_words(tmp_path):
    rule = "-" * 74
    banner = (
        f"{rule}\nPrimary job  terminated normally, but 1 process returned\na non-zero exit code.\n{rule}\n"
    )
    (tmp_path / "err").write_text(f"mesh is degenerate\n{banner * 3}")
    assert last_lines(str(tmp_path / "err")) == "mesh is degenerate"
