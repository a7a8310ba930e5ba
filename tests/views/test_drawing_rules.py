"""Rules that hold for any names and any counts."""

import fnmatch
import io
import os
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster import graphviz
from hpcflow.graph.diagram import Arrow, Box, Diagram, Figure, Spot
from hpcflow.instance.journal import RunSettings
from hpcflow.site.model import NodeType, Partition, Shape, Site
from hpcflow.util.units import GIB, MIB
from hpcflow.views.console import Screen
from hpcflow.views.report.graph import to_svg
from hpcflow.views.report.usage import cores_held, round_memory, round_time
from hpcflow.views.summary import (
    BAR_WIDTH,
    RunSummary,
    SummaryRow,
    _TimeLeftEstimator,
    draw_summary,
    pattern_for,
)

counts = st.lists(st.sampled_from([0, 0, 1, 7, 1000, 2_000_000]), min_size=8, max_size=8)
words = st.text("ab1./-_ ", min_size=1, max_size=90)


class Narrow(Screen):
    size = os.terminal_size((80, 24))


@given(st.lists(st.builds(SummaryRow, words, counts, words, st.none() | st.floats(1, 1e6)), max_size=30))
def test_a_board_fits_its_screen(rows):
    totals = [sum(row.counts[state] for row in rows) for state in range(8)]
    summary = RunSummary(
        at=0, began=0, ending="", site="", counts=totals, rows=rows, groups=len(rows), jobs="", notes=[]
    )
    lines = draw_summary(Narrow(io.StringIO()), summary, height=20)
    assert len(lines) <= 20
    assert max(map(len, lines)) < 80


@given(counts)
def test_a_bar_is_full_only_when_all_is_done_and_hides_no_failure(counts):
    rows = [SummaryRow("a", counts)]
    summary = RunSummary(
        at=0, began=0, ending="", site="", counts=counts, rows=rows, groups=1, jobs="", notes=[]
    )
    bar = draw_summary(Narrow(io.StringIO()), summary)[0].split()[1]
    assert len(bar) == BAR_WIDTH
    assert ("x" in bar) == bool(counts[5])
    assert (bar == "━" * BAR_WIDTH) == (0 < counts[4] == sum(counts))


def test_the_time_left_follows_the_pace_and_leaves_out_the_wait_in_the_queue():
    def counts(queued, running, done):
        return [0, queued, 0, running, done, 0, 0, 0]

    estimator = _TimeLeftEstimator(0, 0)
    assert estimator.left(1000, counts(100, 0, 0)) is None
    assert estimator.left(1030, counts(90, 10, 0)) is None
    assert estimator.left(1060, counts(80, 10, 10)) == 540
    assert estimator.left(1080, counts(80, 10, 10)) == 520


@given(st.lists(st.text("ab12./-", min_size=1, max_size=8), min_size=1, max_size=5))
def test_a_pattern_matches_the_names_that_it_stands_for(names):
    assert all(fnmatch.fnmatchcase(name, pattern_for(names)) for name in names)


@settings(max_examples=40)
@given(st.text(st.sampled_from("<>&\"'\\N;#x{}[]\n\x00\uffffé "), max_size=12) | st.text(max_size=12))
def test_any_text_gives_a_sound_picture(text):
    graphviz()
    spot = Spot((Box("branch", text),), text)
    diagram = Diagram({spot: Figure("task", [text])}, {Arrow(spot, spot, label=text): None})
    elements = {element.tag.partition("}")[2] for element in ElementTree.fromstring(to_svg(diagram)).iter()}
    assert {"path"} < elements <= {"svg", "g", "path", "polygon", "text"}


@pytest.mark.parametrize(
    ("used", "asked"), [(0, 0), (MIB, 100 * MIB), (1001 * MIB, GIB), (8.1 * GIB, 9 * GIB)]
)
def test_memory_is_rounded_up(used, asked):
    assert round_memory(used) == asked


@pytest.mark.parametrize(("used", "asked"), [(0, 60), (61, 120), (601, 900), (7201, 9000)])
def test_time_is_rounded_up(used, asked):
    assert round_time(used) == asked


@pytest.mark.parametrize(("whole_nodes", "cores"), [(True, 256), (False, 20)])
def test_a_job_is_charged_for_whole_nodes_where_it_gets_them(whole_nodes, cores):
    site = Site(partitions={"cpu": Partition(nodes=(NodeType(cores=128),), whole_nodes=whole_nodes)})
    assert cores_held(RunSettings(site=site), Shape(partition="cpu", cpus=10, nodes=2)) == cores
