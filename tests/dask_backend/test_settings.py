"""The `dask` section of a site file, and the scripts that come of it."""

import os
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcflow.graph.resources import Resources
from hpcflow.shell.setup import stop_on_failure_in_any_shell
from hpcflow.site.loading import read_site
from hpcflow.site.placement import place
from hpcflow.util.errors import InputError
from hpcflow_dask import discovery, worker_jobs
from hpcflow_dask.worker_jobs import as_exports
from support import REPOSITORY

SIZE = "cores: 4, memory: 8G, walltime: 90m, host: 127.0.0.1"


@pytest.fixture
def surveyed(user, monkeypatch):
    """The site and the job scripts for a site file. They are made in this process, to save time."""
    for name in ("qsub", "bsub", "condor_submit"):
        user.write(f"bin/{name}", "#!/bin/sh\nexit 1")
    monkeypatch.setenv("PATH", str(user.folder / "bin"))

    def read(text):
        scripts = {}
        monkeypatch.setattr(
            discovery, "job_scripts", lambda site: scripts.update(worker_jobs.checked_scripts(site))
        )
        return discovery.fill_in(read_site(str(user.write("site.yaml", text)))), scripts

    return read


@pytest.mark.parametrize(
    ("keys", "lines"),
    [
        ("cluster: PBSCluster, account: '0123'", ["#PBS -l walltime=01:30:00", "#PBS -A 0123"]),
        ("cluster: lsf, account: p, options: {use_stdin: false}", ["#BSUB -W 01:30", '#BSUB -P "p"']),
        ("cluster: sge, queue: q, options: {job_extra_directives: [-pe smp 4]}", ["#$ -q q", "#$ -pe smp 4"]),
        ("cluster: dask_jobqueue.HTCondorCluster, options: {disk: 1GB}", ["MY.DaskWorkerCores = 4"]),
    ],
)
def test_each_batch_system_gets_its_own_spelling(surveyed, keys, lines):
    _, scripts = surveyed(f"dask: {{{keys}, {SIZE}}}\nsetup: [export A=$(date)]")
    assert set(lines) <= set(scripts["dask"].splitlines())
    [command] = [line for line in scripts["dask"].splitlines() if "dask_worker" in line]
    assert "tls://127.0.0.1:" in command
    assert "--no-dashboard" in command
    assert "$(" not in command  # a macro, to HTCondor


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dask: {cluster: pbs}", "dask.walltime is missing"),
        ("dask: {walltime: 3h}", "dask.walltime needs dask.cluster"),
        ("dask: {address: 'tcp://127.0.0.1:1', cluster: pbs}", "dask.cluster has no use beside dask.address"),
        ("dask: {dashboard: ':8787'}", "needs a host and a port"),
        ("backend: dask\nhead: {job: true}", "cannot run the head as a job"),
        (f"dask: {{cluster: PBSClustr, {SIZE}}}", "Did you mean 'PBSCluster'?"),
        (f"dask: {{cluster: slurm, {SIZE}}}", "needs sbatch"),
        (f"dask: {{cluster: htcondor, {SIZE}}}", "how much disk"),
        (f"dask: {{cluster: pbs, {SIZE}, options: {{resource_spek: a}}}}", "Did you mean 'resource_spec'?"),
        (f"dask: {{cluster: pbs, {SIZE}, options: {{security: false}}}}", "set by hpcflow"),
        (f"dask: {{cluster: pbs, {SIZE}, options: {{job_extra_directives: -V}}}}", "must be a list"),
        ("dask: {cluster: pbs, cores: 1, memory: 1G, walltime: 1h, interface: ib9}", "dask.interface: 'ib9'"),
    ],
)
def test_a_mistake_is_named_with_its_fix(surveyed, text, expected):
    with pytest.raises(InputError) as caught:
        surveyed(text)
    assert expected in str(caught.value)


def test_a_dask_that_does_not_import_is_named_with_its_error(user):
    user.write("guard/dask_jobqueue.py", "raise RuntimeError('built for another Dask')")
    user.write("site.yaml", f"dask: {{cluster: pbs, {SIZE}}}")
    printed = user.hpcflow("site", "show", "site.yaml", "--ask", expect=1).stderr
    assert printed == "error: Dask does not start in this Python: RuntimeError: built for another Dask\n"


def test_a_task_goes_to_the_first_kind_of_worker_that_holds_it(surveyed):
    kinds = "kinds: {gpu: {gpus: 2, queue: gpu}, long: {walltime: 2d}}"
    site, scripts = surveyed(f"account: mine\ndask: {{cluster: pbs, {SIZE}, {kinds}}}")
    tasks = (Resources(cpus=4), Resources(gpus=1), Resources(time="1d"), Resources(profile="long"))
    assert [place(site, task).partition for task in tasks] == ["dask", "gpu", "long", "long"]
    assert {"#PBS -q gpu", "#PBS -A mine"} <= set(scripts["gpu"].splitlines())
    for task in (Resources(cpus=5), Resources(memory="9G"), Resources(time="3d"), Resources(ranks=8)):
        with pytest.raises(InputError):
            place(site, task)


@settings(max_examples=30)
@given(st.binary().filter(lambda value: b"\0" not in value))
def test_any_variable_reaches_a_batch_job_as_it_is(value):
    script = as_exports({"MINE": os.fsdecode(value), "not a name": "x", "SLURM_JOB_ID": "7"})
    script += 'printf %s "$MINE$SLURM_JOB_ID"'
    assert subprocess.check_output(["/bin/sh", "-c", script], env={}) == value


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_a_setup_line_that_fails_stops_the_job_and_is_named(shell):
    lines = stop_on_failure_in_any_shell(("for a in 1 2\ndo echo $a\ndone", "test 'a' = $(echo b)"))
    script = "\n".join([*lines, "echo on"])
    done = subprocess.run([shell, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "1\n2\n")
    assert done.stderr.endswith("failed: test 'a' = $(echo b)\n")


def test_the_manuals_site_file_is_right(surveyed):
    text = re.search(r"```yaml\n(.*?)```", (REPOSITORY / "docs/dask.md").read_text(), re.DOTALL)[1]
    _, scripts = surveyed(text.replace("ib0", "lo"))
    assert "#PBS -l select=1:ncpus=32:mem=120gb:ngpus=4" in scripts["gpu"]
    assert "--interface lo" in scripts["dask"]
