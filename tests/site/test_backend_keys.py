"""The keys that backends add to site files, and how a Site stores them."""

import json

import pytest

from hpcflow.backend import open_backend
from hpcflow.graph.resources import Resources
from hpcflow.instance.migration.records import decode_head_started
from hpcflow.site.loading import read_site
from hpcflow.site.placement import place
from packages import package, shell

SITE_KEYS = """
    from msgspec import Struct
    from hpcflow.site.backend_keys import BackendKeys
    from hpcflow.site.model import JobTime, Size

    class Server(Struct):
        host: str
        scratch: dict[str, Size] = {}
        linger: JobTime | None = None

    class InPartition(Struct):
        qsub: dict[str, str] = {}

    class AtTop(InPartition):
        server: Server | None = None

    KEYS = BackendKeys(site=AtTop, partition=InPartition)
"""


@pytest.fixture
def show(user):
    """`site show` for a file's text, with a backend `pbs` installed."""
    user.write("lib/hpcflow_pbs/__init__.py", "")
    user.write("lib/hpcflow_pbs/site_keys.py", SITE_KEYS)
    user.env["PYTHONPATH"] = str(user.folder / "lib")

    def show(text, expect=0):
        user.write("site.yaml", text)
        done = user.hpcflow("site", "show", "site.yaml", expect=expect)
        return done.stdout + done.stderr

    return show


def test_a_backends_keys_are_merged_shown_and_imply_it(user, show):
    user.write("base.yaml", "qsub: {m: n, j: oe}\nserver: {host: a, scratch: {ssd: 2048}, linger: 90}")
    shown = show("extends: base.yaml\naccount: p1\nqsub: {j: null}")
    assert shown.splitlines()[1:5] == ["backend: pbs", "account: p1", "qsub:", "  m: n"]
    assert "scratch: {ssd: 2G}" in shown and "linger: 90m" in shown
    assert show(shown) == shown
    assert "backend: pbs" in show("partitions: {a: {qsub: {m: n}}}")
    assert "backend: slurm" in show("partitions: [a]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "partitions:\n  a:\n    qsb: {}",
            "site.yaml:3: unknown key 'qsb' in partitions.a.\n  Did you mean 'qsub'?",
        ),
        ("server:\n  host: a\n  linger: soon", "site.yaml:3: server.linger: 'soon' is not a time"),
        ("profiles:\n  a:\n    server: {}", "site.yaml:3: unknown key 'server'"),
        ("server: {linger: 1}", "site.yaml: Object missing required field `host`"),
        ("backend: null\nserver: {linger: 1}", "site.yaml: Object missing required field `host`"),
        ("backend: slurm\nserver: {linger: 1}", "server: Object missing required field `host`"),
        ("backend: pbz", "Did you mean 'pbs'?"),
    ],
)
def test_a_mistake_in_them_gets_its_file_and_line(show, text, message):
    assert message in show(text, expect=2)


@pytest.mark.parametrize(
    ("name", "fix"), [("SLURM", "Did you mean 'slurm'?"), ("a.b", "Choose one of: fork")]
)
def test_an_unknown_backend_on_the_command_line_gets_the_same_advice(user, name, fix):
    done = user.hpcflow("submit", package(user, shell("A", "true")), "--backend", name, expect=2)
    assert f"there is no backend named {name!r}" in done.stderr and fix in done.stderr


def test_the_chosen_backend_reads_a_key_that_two_declare(user, show):
    user.write("lib/hpcflow_sge/site_keys.py", SITE_KEYS.replace("dict[str, str] = {}", "bool = False"))
    assert "qsub: true" in show("backend: sge\nqsub: true")
    assert "qsub must be a mapping, not True" in show("backend: pbs\nqsub: true", expect=2)


def test_neither_a_broken_backend_nor_a_script_with_such_a_name_gets_in_the_way(user, show):
    user.write("lib/hpcflow_broken/site_keys.py", "import no_such_module")
    user.write("lib/hpcflow_mine.py", "raise SystemExit('imported')")
    assert "backend: slurm" in show("sbatch: {hold: true}")


def test_a_run_on_fork_and_its_views_import_no_cluster_backend(user):
    user.env["PYTHONVERBOSE"] = "1"
    printed = user.submit(package(user, shell("A", "true")), "--site", "local").stderr
    printed += user.hpcflow("status", user.instance).stderr
    assert "import 'hpcflow_fork'" in printed
    assert "import 'hpcflow_slurm" not in printed and "import 'hpcflow_dask" not in printed


def test_an_exclusive_job_is_filled_with_tasks(user):
    text = """
        sbatch: {exclusive: true}
        partitions: {a: {nodes: {cores: 8}}}
        profiles: {b: {sbatch: {exclusive: false}}}
    """
    site = open_backend(read_site(str(user.write("site.yaml", text)))).site
    assert [place(site, Resources(profile=name)).cpus for name in ("a", "b")] == [8, 1]


@pytest.mark.parametrize("backend", ["fork", "slurm", "dask"])
def test_a_site_of_format_1_equals_one_that_is_read_anew(user, backend):
    stored = {
        "name": "site",
        "backend": backend,
        "sbatch": {"gres": {"rename": "gpus"}, "mem": False},
        "partitions": {"a": {"sbatch": {"exclusive": True}}, "b": {}},
        "profiles": {"c": {"qos": "q", "sbatch": {"hint": "x"}}},
        "dask": {"cluster": "pbs", "kinds": {"gpu": {"gpus": 1}}},
        "slurm": {"keep_variables": ["SLURM_HINT"]},
    }
    expected = open_backend(read_site(str(user.write("site.yaml", json.dumps(stored))))).site
    expected.connection = stored["contact"] = {"cluster": "test", "variables": {"SLURM_CONF": "/c"}}
    line = {"is": "began", "process": "", "at": 0, "settings": {"site": stored}}
    assert decode_head_started(json.dumps(line).encode()).settings.site == expected
