"""Reading Slurm's answers, including those that the test cluster cannot give."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcflow.site.model import NodeType, Partition, Site
from hpcflow.util.commands import Reply
from hpcflow.util.units import MIB
from hpcflow_slurm import replies
from hpcflow_slurm.connection import SlurmConnection, environment_for
from hpcflow_slurm.discovery import fill_in

HOME = SlurmConnection(cluster="home")


@pytest.mark.parametrize(
    ("out", "ids"),
    [
        ("12\n", ["12_0"]),
        ("12;home\n", ["12_0"]),
        ("12;away\n", ["12_0;away"]),
        ("--> Checking 3 quotas...OK\nSubmitted batch job 12 on cluster away\n", ["12_0;away"]),
    ],
)
def test_only_a_line_that_is_wholly_an_id_counts(out, ids):
    assert replies.submitted(Reply(0, out, "7"), 1, True, HOME) == ids


def test_two_ids_are_no_answer():
    assert replies.submitted(Reply(0, "2026\n12\n", ""), 1, True, HOME).kind == "unclear"


def test_folded_arrays_and_unknown_states_are_alive():
    lines = [
        "JOBID|STATE|REASON|NAME",
        "7_[1%1]|PENDING|JobArrayTaskLimit|hf-a",
        "7_[3-7:2,9]|REQUEUE_HOLD|None|hf-a",
        "7_0|RD|None|hf-a",
        "7_2|COMPLETED|None|hf-a",
        "8|RUNNING|None|someone|else",
        "9_0|RUNNING|None|renamed",
    ]
    queue = replies.listed("\n".join(lines), "hf-", {("hf-b", 0): "9_0"}, HOME)
    pending = {("hf-a", index): "pending" for index in (1, 3, 5, 7, 9)}
    running = {("hf-a", 0): "running", ("hf-b", 0): "running"}
    assert {key: job.state for key, job in queue.jobs.items()} == pending | running
    assert queue.others == 1


@pytest.mark.parametrize(
    ("reason", "hopeless"),
    [
        ("PartitionNodeLimit", True),
        ("QOSMaxWallDurationPerJobLimit", True),
        ("QOSMaxJobsPerUserLimit", False),
        ("AssocGrpCpuLimit", False),
        ("ReqNodeNotAvail, Reserved for maintenance", False),
    ],
)
def test_only_a_limit_on_one_job_is_hopeless(reason, hopeless):
    assert replies.listed(f"7_0|PENDING|{reason}|hf-a", "hf-", {}, HOME).jobs["hf-a", 0].hopeless is hopeless


@given(st.sets(st.tuples(st.integers(1, 3), st.integers(0, 30))))
def test_folded_ids_name_exactly_the_same_jobs(jobs):
    ids = {f"{number}_{index}" for number, index in jobs}
    text = "\n".join(f"{word}|PENDING|None|hf-{word[0]}" for word in replies.fold(ids))
    assert {job.id for job in replies.listed(text, "hf-", {}, HOME).jobs.values()} == ids


def test_an_enclosing_jobs_variables_go_and_the_cluster_stays():
    site = Site(connection={"variables": {"SLURM_CONF": "/c"}})
    inside = {"SLURM_JOB_ID": "7", "SLURM_CPU_BIND": "x", "SLURM_MEM_PER_CPU": "1", "TMPDIR": "/local/7"}
    assert environment_for(site, {**inside, "SLURM_MPI_TYPE": "pmix", "A": "b"}) == {
        "SLURM_CONF": "/c",
        "SLURM_MPI_TYPE": "pmix",
        "A": "b",
    }


def node(partitions, memory, more=""):
    return (
        f"NodeName=n CoresPerSocket=32 {more} CPUEfctv=112 CPUTot=128 Sockets=2 ThreadsPerCore=2"
        f" RealMemory={memory} MemSpecLimit=1000 Partitions={partitions} Reason=bad RealMemory=5"
    )


CENTRE = "\n".join(
    [
        "AccountingStorageEnforce = associations,limits,qos",
        "MaxArraySize            = 500",
        "PartitionName=gpu QoS=gpu MaxTime=2-00:00:00",
        "PartitionName=scavenge PreemptMode=CANCEL",
        "PartitionName=cpu Default=YES OverSubscribe=EXCLUSIVE MaxTime=2-00:00:00 MaxNodes=64",
        node("cpu,scavenge", 1_001_000, "AvailableFeatures=amd,fat"),
        node("cpu", 251_000),
        node("cpu", 252_000),
        node("gpu", 501_000, "Gres=gpu:a100:3(S:0-1),gpu:1g.5gb:1,nvme:3600"),
        "QOS=normal(1) MaxWallPJ=240",
        "QOS=gpu(2) MaxWallPJ=720 MaxTRESPJ=cpu=9,node=2",
    ]
)


def test_the_survey_reads_a_large_centre():
    site = fill_in(Site(profiles={"fat": Partition(partition="cpu", constraint="fat")}), CENTRE, {})
    cpu, gpu = site.partitions["cpu"], site.partitions["gpu"]
    fat = NodeType(cores=56, memory=1_000_000 * MIB, gpus=0, count=1)
    assert list(site.partitions) == ["cpu", "scavenge", "gpu"] and site.limits.array_size == 500
    assert cpu.nodes == (NodeType(cores=56, memory=250_000 * MIB, gpus=0, count=2), fat)
    assert (cpu.whole_nodes, cpu.default_time, cpu.max_time) == (True, 4 * 3600, 48 * 3600)
    assert (gpu.nodes[0].cores, gpu.nodes[0].gpus, gpu.max_time, gpu.max_nodes) == (112, 4, 12 * 3600, 2)
    assert site.partitions["scavenge"].automatic is False
    assert site.profiles["fat"].nodes == (fat,)


@given(st.integers(0, len(CENTRE)), st.integers(0, 60), st.text("=0:-,( \nx²", max_size=4))
def test_no_damage_to_its_answer_fails_the_survey(at, length, junk):
    site = fill_in(
        Site(partitions={"mine": Partition(qos="q")}), CENTRE[:at] + junk + CENTRE[at + length :], {}
    )
    assert site.partitions["mine"].qos == "q"
