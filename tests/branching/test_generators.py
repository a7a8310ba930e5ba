import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcflow.branching.evaluation import matches

MAIN = """
@tb.workflow
class Main:
    @tb.dynamical_workflow_generator({results})
    def each(self):
        return tb.node("fan", words=["tin", "gold"])
"""

PARTS = """
@tb.workflow
class Leaf:
    @tb.define
    def t(self):
        return "leaf"

@tb.workflow
class Word:
    word = tb.var()

    @tb._if({"tin": "short", "gold": "long"})
    @tb.define
    def t(self):
        return self.word

    @tb.branch("short")
    @tb.subworkflow
    def leaf(self):
        return Leaf()

    @tb.branch("long", loop=True)
    @tb.define
    def size(self):
        return 4
"""


def generator(body):
    lines = "".join(f"    {line}\n" for line in body.strip().splitlines())
    return f"{PARTS}\n@tb.dynamical_workflow_generator_task\ndef fan(words):\n{lines}"


WORDS = generator("""
for word in words:
    yield word, Word(word=word)
yield "t", tb.node("add", a=1)
""")


def test_results_gather_what_their_patterns_match(evaluate):
    results = {
        "nodes": "*",
        "direct": "*/*",
        "all": "**",
        "ts": "**/t",
        "union": ["t", "*/size-*"],
        "no": "x",
    }
    outputs = evaluate(MAIN.format(results=results), tasks=WORDS).outputs
    everything = {"gold/size-001": 4, "gold/t": "gold", "t": 2, "tin/leaf/t": "leaf", "tin/t": "tin"}
    assert outputs == {
        "each/init": None,
        **{f"each/{name}": output for name, output in everything.items()},
        "each/nodes": {"t": 2},
        "each/direct": {"gold/size-001": 4, "gold/t": "gold", "tin/t": "tin"},
        "each/all": everything,
        "each/ts": {"gold/t": "gold", "t": 2, "tin/leaf/t": "leaf", "tin/t": "tin"},
        "each/union": {"gold/size-001": 4, "t": 2},
        "each/no": {},
    }
    assert list(outputs["each/all"]) == list(everything)


def test_a_result_needs_only_the_tasks_that_match(evaluate):
    tasks = generator('yield "good", tb.node("add", a=1)\nyield "bad", tb.node("boom")')
    run = evaluate(MAIN.format(results={"some": "g*", "all": "*"}), tasks=tasks)
    assert run.outputs["each/some"] == {"good": 2}
    assert run.states["each/all"] == "cancelled"


def test_a_result_is_not_made_from_a_control_flow_that_stopped(evaluate):
    tasks = generator('yield "tin", Word(word="tin")\nyield "lead", Word(word="lead")')
    run = evaluate(MAIN.format(results={"leaves": "*/leaf/t"}), tasks=tasks)
    assert run.states["each/leaves"] == "cancelled"
    assert run.outputs["each/tin/leaf/t"] == "leaf"


def test_generators_nest_loop_and_jump(evaluate):
    workflow = """
        @tb.workflow
        class Outer:
            @tb.branch("entry", loop=True)
            @tb.jump("end")
            @tb.dynamical_workflow_generator({"all": "**"})
            def each(self):
                return tb.node(outer)

            @tb.branch("end")
            @tb.define
            def report(self):
                return self.each.all

        @tb.dynamical_workflow_generator_task
        def outer():
            yield 1, Main()

        @tb.workflow
        class Main:
            @tb.dynamical_workflow_generator({"nodes": "*"})
            def each(self):
                return tb.node("fan", words=[])
    """
    run = evaluate(workflow, "Outer()", WORDS)
    assert run.outputs["report"] == {"1/each/t": 2}
    assert run.outputs["each-001/1/each/nodes"] == {"t": 2}


def test_what_is_yielded_is_taken_as_it_is_then_and_may_refer_to_its_siblings(evaluate):
    tasks = generator("""
growing = []
for word in words:
    growing.append(word)
    yield f"lists/{word}", tb.node("define", obj=growing)
leaf = Leaf()
yield "reader", tb.node("define", obj=[leaf.t.upper()])
yield "leaf", leaf
""")
    outputs = evaluate(MAIN.format(results={"all": "**"}), tasks=tasks).outputs
    expected = {"lists/tin": ["tin"], "lists/gold": ["tin", "gold"], "reader": ["LEAF"], "leaf/t": "leaf"}
    assert outputs["each/all"] == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('yield "a", Leaf()\nyield "a", Leaf()', "yields the name 'a' twice"),
        ('yield "a/b", Leaf()\nyield "a", Leaf()', "'a/b', which would be in the folder of 'a'"),
        ('yield "init", Leaf()', "'init', which is the generator's own"),
        ('yield "all", Leaf()', "'all', which is the generator's own"),
        ('yield "../out", Leaf()', "'../out' cannot be a name"),
        ('yield "/tmp", Leaf()', "'/tmp' cannot be a name"),
        ('yield "a" * 300, Leaf()', "cannot be a name"),
        ("yield None, Leaf()", "None cannot be a name"),
        ("yield Leaf()", "not a pair"),
        ('yield "a", Leaf', "Call the class: Leaf(...)"),
        ('yield "a", Word()', "workflow Word needs the variable 'word'"),
        ('yield "a", Word(word=(n for n in ()))', "the argument 'word' of Word cannot be sent"),
    ],
)
def test_a_wrong_yield_fails_the_generator(evaluate, body, message):
    run = evaluate(MAIN.format(results={"all": "**"}), tasks=generator(body))
    assert run.states == {"each/init": "failed", "each/all": "cancelled"}
    assert "workflow Main, branch entry, generator each" in run.errors["each/init"]
    assert message in run.errors["each/init"]


def test_an_endless_generator_is_stopped(evaluate, monkeypatch):
    monkeypatch.setattr("hpcflow.branching.tasks.MAX_YIELDS", 50)
    run = evaluate(MAIN.format(results={}), tasks=generator('while True:\n    yield "again", Leaf()'))
    assert "it yields more than 50 times" in run.errors["each/init"]


def test_a_generator_needs_its_decorator(evaluate):
    run = evaluate(MAIN.format(results={}), tasks="def fan(words):\n    yield from ()\n")
    assert "Put @tb.dynamical_workflow_generator_task above fan" in run.errors["each/init"]


def fits(segments, parts):
    if not parts:
        return not segments
    if parts[0] == "**":
        return any(fits(segments[skipped:], parts[1:]) for skipped in range(len(segments) + 1))
    return bool(segments) and parts[0] in ("*", segments[0]) and fits(segments[1:], parts[1:])


@given(
    st.lists(st.sampled_from("ab"), min_size=1, max_size=5),
    st.lists(st.sampled_from(["a", "b", "*", "**"]), min_size=1, max_size=5),
)
def test_patterns_agree_with_their_definition(segments, parts):
    assert matches("/".join(segments), ["/".join(parts)]) == fits(segments, parts)
