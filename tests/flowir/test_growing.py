"""Imports, loops and observers."""

import pytest

from support import wait_until

COUNTING = """
    type: DoWhile
    inputBindings: {n: {type: output}}
    loopBindings: {n: "Add:output"}
    condition: stage1.Check:output
    components:
    - name: Add
      command: {executable: echo, arguments: "$((n:output + 1 + 0 * n:output))"}
      references: ["n:output"]
    - name: Check
      stage: 1
      command: {interpreter: bash, arguments: "CHECK"}
      references: ["stage0.Add:output"]
"""
AROUND = """
    components:
    - {name: Seed, command: {executable: echo, arguments: "0"}}
    - {name: count, stage: 1, $import: loop.yaml, bindings: {n: "stage0.Seed:output"}}
    - name: Last
      stage: 3
      command: {executable: echo, arguments: "stage1.Add:output of stage1.Add:loopoutput"}
      references: ["stage1.Add:output", "stage1.Add:loopoutput"]
    output:
      Count: {data-in: "stage1.Add:output"}
"""


def counting(author, check):
    return author.write(AROUND, {"conf/loop.yaml": COUNTING.replace("CHECK", check)})


def test_iterations_are_in_numeric_order(author):
    done = counting(author, "test stage0.Add:output -lt 12 && echo True || echo FALSE").submit("-j", "1")
    assert author.stdout("Last", 3) == "12 of 1 2 3 4 5 6 7 8 9 10 11 12\n"
    assert "Count = 12" in done.stdout


def test_a_condition_that_is_neither_true_nor_false_fails(author):
    assert (
        "must hold true or false, but it holds '1'"
        in counting(author, "echo stage0.Add:output").submit(expect=1).stderr
    )


@pytest.mark.parametrize("options", [[], ["--keep-going"]])
def test_a_failed_loop_resumes_where_it_was(author, options):
    check = (
        "case stage0.Add:output in 3) ls ../../../fixed >&2 || exit;; 5) exec echo false;; esac; echo true"
    )
    counting(author, check).submit(*options, expect=1)
    early = author.user.instance / "stages/stage1/1#Add/out.stdout"
    written = early.stat().st_mtime_ns
    (author.user.instance / "fixed").touch()
    author.user.hpcflow("resume", author.user.instance)
    assert author.stdout("Last", 3) == "5 of 1 2 3 4 5\n"
    assert early.stat().st_mtime_ns == written


def test_replicas_and_shutdowns_pass_through_a_loop(author):
    loop = """
        type: DoWhile
        inputBindings: {}
        condition: Stop:output
        components:
        - name: Try
          command:
            interpreter: bash
            arguments: test %(replica)s != 1 && echo %(loopIteration)s.%(replica)s
          workflowAttributes: {replicate: 3, shutdownOn: [KnownIssue]}
        - name: Stop
          command: {interpreter: bash, arguments: "test %(loopIteration)s = 0 && echo true || echo false"}
          references: ["Try:link"]
          workflowAttributes: {aggregate: true}
    """
    author.write(
        """
        components:
        - {name: tries, $import: loop.yaml}
        - {name: Each, command: {executable: echo, arguments: "Try:output"}, references: ["Try:output"]}
        - name: All
          command: {executable: echo, arguments: "Try:loopoutput / Each:output"}
          references: ["Try:loopoutput", "Each:output"]
          workflowAttributes: {aggregate: true}
        """,
        {"conf/loop.yaml": loop},
    ).submit()
    assert author.stdout("All") == "0.0 1.0 0.2 1.2 / 1.0 1.2\n"
    assert author.states()["stage0.Each1"] == "skipped"


def test_a_plain_include(author):
    part = """
        type: Workflow
        inputBindings: {source: {type: ref}}
        components:
        - {name: Use, command: {executable: cat, arguments: "source/f:ref"}, references: ["source/f:ref"]}
    """
    author.write(
        """
        components:
        - {name: Make, command: {executable: "true"}}
        - {name: part, stage: 1, $import: part.yaml, bindings: {source: "stage0.Make/sub:ref"}}
        """,
        {"conf/part.yaml": part},
    )
    assert author.arguments()["stage1.Use"] == "stage0.Make/sub/f:ref"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("{n: {type: output}}", "{n: {type: output}, m: {type: ref}}", "'m' is not given"),
        ('"Add:output"}', '"Add:ref"}', "has the type output"),
        ("condition: stage1.Check:output", "condition: stage0.Add:ref", "must be an :output reference"),
        ("type: DoWhile", "type: While", "DoWhile or Workflow"),
    ],
)
def test_mistakes_in_a_loop(author, old, new, expected):
    text = COUNTING.replace("CHECK", "echo stage0.Add:output").replace(old, new)
    assert expected in author.write(AROUND, {"conf/loop.yaml": text}).refusal()


def test_replicated_observers_hold_no_slot_between_runs(author):
    """Two producers and two observers get three slots, and each producer waits for its observer."""
    author.write("""
        components:
        - name: Sim
          command:
            interpreter: bash
            arguments: echo early > f; until test -f $INSTANCE_DIR/go; do sleep 0.1; done; echo late > f
          workflowAttributes: {replicate: 2}
        - name: Watch
          command: {executable: echo, arguments: "%(replica)s Sim/f:output"}
          references: ["Sim/f:output"]
          workflowAttributes: {repeatInterval: 1}
        - {name: Report, command: {executable: echo, arguments: "Watch:output"}, references: ["Watch:output"]}
    """)
    user = author.user
    head = user.start_submit("pkg", "-j", "3")
    wait_until(lambda: len(list(user.instance.glob("stages/stage0/Watch?/streams/0.stdout"))) == 2)
    (user.instance / "go").touch()
    user.finish(head)
    assert user.read("stages/stage0/Watch1/streams/0.stdout") in ("1 early\n", "1\n")
    assert author.stdout("Report1") == "1 late\n"
    assert len(author.states()) == 6


def test_a_failing_observer_is_retried_and_named(author):
    done = author.write("""
        components:
        - name: Watch
          command: {interpreter: bash, arguments: "echo x >> runs; exit 4"}
          workflowAttributes: {repeatInterval: 5, repeatRetries: 6}
    """).submit()
    assert "the last run of the observer stage0.Watch failed with exit code 4" in done.stderr
    assert author.user.read("stages/stage0/Watch/runs") == "x\n" * 7
    kept = sorted(path.stem for path in author.user.instance.glob("stages/stage0/Watch/streams/*.stdout"))
    assert kept == ["2", "3", "4", "5", "6"]


def test_an_observer_watches_again_when_its_producer_is_resumed(author):
    author.write("""
        components:
        - name: Sim
          command:
            interpreter: bash
            arguments: test -f ../../../fixed && until test -f ../Watch/saw; do date > now; sleep 0.1; done
        - name: Watch
          command: {interpreter: bash, arguments: "test ! -f Sim:ref/now || touch saw"}
          references: ["Sim:ref"]
          workflowAttributes: {repeatInterval: 5}
    """).submit("-j", "2", "--keep-going", expect=1)
    (author.user.instance / "fixed").touch()
    author.user.hpcflow("resume", author.user.instance)
    assert author.states() == {"stage0.Sim": "done", "stage0.Watch": "done"}
