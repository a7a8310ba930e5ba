"""What a site file leaves open, read from the answers of one scontrol call."""

from __future__ import annotations

import contextlib
import grp
import os
import re
from collections.abc import Iterable, Mapping
from functools import partial

from msgspec.structs import replace

from hpcflow.site.model import Limits, NodeType, Partition, Site
from hpcflow.site.placement import least, overlay, partition_settings
from hpcflow.util.units import MIB, parse_time
from hpcflow_slurm.answers import Answers, Record, number


def fill_in(site: Site, text: str, env: Mapping[str, str]) -> Site:
    """`site`, with the cluster's answers wherever it says nothing."""
    answers = Answers(text)
    config = answers.config
    site = replace(
        site,
        account=site.account or env.get("SBATCH_ACCOUNT", ""),
        qos=site.qos or env.get("SBATCH_QOS", ""),
        partition=site.partition or ("" if site.partitions else env.get("SBATCH_PARTITION", "")),
        contact=replace(
            site.contact,
            cluster=config.get("ClusterName", ""),
            version=config.get("SLURM_VERSION", ""),
            accounting="slurmdbd" in config.get("AccountingStorageType", ""),
            accounts=tuple(answers.accounts),
        ),
    )
    site.limits = _limits(answers, site)
    if config.get("MaxArraySize") == "0":
        site.sbatch = {"array": False, **site.sbatch}
    return replace(site, partitions=_partitions(answers, site), profiles=_profiles(answers, site))


def _limits(answers: Answers, site: Site) -> Limits:
    limits = site.limits
    if "MaxArraySize" in answers.config:
        most = max(number(answers.config, "MaxArraySize"), 1)
        limits = replace(limits, array_size=min(limits.array_size or most, most))
    if answers.enforces_limits and not limits.submitted_jobs:
        limits = replace(limits, submitted_jobs=number(answers.association(site.account), "MaxSubmitJobs"))
    return limits


def _partitions(answers: Answers, site: Site) -> dict[str, Partition]:
    partitions = {}
    for name in dict.fromkeys([*site.partitions, *sorted(answers.partitions, key=partial(_rank, answers))]):
        found = _queue(answers, partition_settings(site, name))
        if name not in site.partitions and (site.partitions or not _is_open(answers, name, site)):
            found = replace(found, automatic=False)
        partitions[name] = overlay(found, site.partitions.get(name, Partition()))
    return partitions


def _profiles(answers: Answers, site: Site) -> dict[str, Partition]:
    """A profile's constraint, GPU type and QoS can give it other nodes and times than its partition's."""
    profiles = dict(site.profiles)
    for name, profile in site.profiles.items():
        if profile.partition:
            found = _queue(answers, partition_settings(site, profile.partition, name))
            stated = site.partitions.get(profile.partition, Partition())
            own = Partition(
                nodes=() if stated.nodes else found.nodes,
                max_time=0 if stated.max_time and not profile.qos else found.max_time,
            )
            profiles[name] = overlay(own, profile)
    return profiles


def _queue(answers: Answers, stated: Partition) -> Partition:
    """What the cluster says of a partition, for the nodes and the QoS that the stated settings choose."""
    partition = answers.partitions.get(stated.partition)
    if partition is None:
        return Partition()
    whole = "linear" in answers.config.get("SelectType", "") or partition.get("OverSubscribe") == "EXCLUSIVE"
    whole = whole if stated.whole_nodes is None else stated.whole_nodes
    records = [node for node in answers.nodes.get(stated.partition, ()) if _is_chosen(node, stated)]
    queue = Partition(
        nodes=_kinds(_node(record, partition, whole) for record in records),
        whole_nodes=whole or None,
        default_time=_time(partition.get("DefaultTime", "")),
        max_time=_time(partition.get("MaxTime", "")),
        min_nodes=number(partition, "MinNodes"),
        max_nodes=number(partition, "MaxNodes"),
    )
    if answers.enforces_limits:
        queue = _within_policy(queue, answers, stated)
    return _with_memory(queue, answers, partition) if queue.nodes else queue


def _within_policy(queue: Partition, answers: Answers, stated: Partition) -> Partition:
    partition = answers.partitions[stated.partition]
    allowed = partition.get("AllowQos", "ALL")
    choices = [stated.qos] if stated.qos else list(answers.qos) if allowed == "ALL" else allowed.split(",")
    # In Slurm's order: the first of these that has a limit sets it.
    policies = [
        answers.qos.get(partition.get("QoS", ""), {}),
        answers.qos.get(choices[0], {}) if len(choices) == 1 else {},
        answers.association(stated.account, stated.partition),
    ]
    minutes = next(filter(None, (number(policy, "MaxWallPJ") for policy in policies)), 0)
    nodes = re.findall(r"\bnode=(\d+)", " ".join(policy.get("MaxTRESPJ", "") for policy in policies))
    queue = replace(
        queue,
        max_time=least(queue.max_time, 60 * minutes),
        max_nodes=least(queue.max_nodes, int(nodes[0]) if nodes else 0),
    )
    # Slurm does not name a user's default QoS. The likeliest may shorten a job, but refuses no task.
    if len(choices) > 1 and (likely := 60 * number(answers.qos.get("normal", {}), "MaxWallPJ")):
        return replace(queue, default_time=least(queue.default_time, queue.max_time, likely))
    return queue


def _with_memory(queue: Partition, answers: Answers, partition: Record) -> Partition:
    usual = queue.nodes[0]
    if not usual.memory:
        return replace(queue, sbatch={"mem": False})  # Slurm would refuse any figure
    if queue.whole_nodes:
        return queue
    for source in (partition, answers.config):
        if each := number(source, "DefMemPerCPU") or number(source, "DefMemPerNode") // usual.cores:
            return replace(queue, default_memory=each * MIB)
    if "MEMORY" not in answers.config.get("SelectTypeParameters", "").upper():
        return queue
    # Here a job that names no figure takes all of a node's memory, and so the whole node.
    share = min(node.memory // node.cores for node in queue.nodes) // MIB * MIB
    return replace(queue, default_memory=share, ask_memory=True)


def _time(text: str) -> float:
    return parse_time(text) if re.fullmatch(r"(\d+-)?\d+:\d+:\d+", text) else 0


def _gpus(node: Record) -> list[tuple[str, int]]:
    """The type and count of each entry in `gpu:a100:4(S:0-1),gpu:2`."""
    entries = re.findall(r"(?:^|,)gpu(?::([^:,(]+))??:(\d+)(?=$|[,(])", node.get("Gres", ""))
    return [(kind, int(count)) for kind, count in entries]


def _is_chosen(node: Record, stated: Partition) -> bool:
    if stated.gpu_type and stated.gpu_type not in dict(_gpus(node)):
        return False
    # Only plain conjunctions are understood. Any other constraint leaves all nodes in.
    wanted = re.split("[&,]", stated.constraint) if re.fullmatch(r"[\w.&,-]+", stated.constraint) else ()
    return set(wanted) <= set(node.get("AvailableFeatures", "").split(","))


def _node(record: Record, partition: Record, whole: bool) -> NodeType:
    cpus = number(record, "CPUEfctv") or number(record, "CPUTot")
    cpus = min(cpus, number(partition, "MaxCPUsPerNode") or cpus)
    cores = number(record, "Sockets") * number(record, "CoresPerSocket")
    if whole and number(record, "CPUTot") > cores:
        cpus //= number(record, "ThreadsPerCore") or 1  # a task for each core, not each hardware thread
    megabytes = number(record, "RealMemory") - number(record, "MemSpecLimit")
    megabytes = min(megabytes, number(partition, "MaxMemPerNode") or megabytes)
    return NodeType(
        cores=max(cpus, 1),
        memory=megabytes * MIB if megabytes > 1 else 0,  # 1 is Slurm's figure where none was configured
        gpus=sum(count for _, count in _gpus(record)),
    )


def _kinds(nodes: Iterable[NodeType]) -> tuple[NodeType, ...]:
    """The kinds of node, commonest first. Memory within a tenth of the smallest counts as the same."""
    kinds: list[list[NodeType]] = []
    for node in sorted(nodes, key=lambda node: (node.cores, node.gpus, node.memory)):
        first = kinds[-1][0] if kinds else NodeType()
        if (node.cores, node.gpus) == (first.cores, first.gpus) and node.memory <= first.memory * 1.1:
            kinds[-1].append(node)
        else:
            kinds.append([node])
    return tuple(replace(kind[0], count=len(kind)) for kind in sorted(kinds, key=len, reverse=True))


def _rank(answers: Answers, name: str) -> tuple[bool, bool]:
    """The default partition comes first; then those with no GPUs, which cost less."""
    has_gpus = any(_gpus(node) for node in answers.nodes.get(name, ()))
    return answers.partitions[name].get("Default") != "YES", has_gpus


def _is_open(answers: Answers, name: str, site: Site) -> bool:
    """Whether a job may be sent to a partition that nobody named."""
    partition = answers.partitions[name]
    if partition.get("Default") == "YES":
        return True
    usual = {"State": "UP", "Hidden": "NO", "RootOnly": "NO", "ReqResv": "NO", "PreemptMode": "OFF"}
    if any(partition.get(key, value) != value for key, value in usual.items()):
        return False

    def admits(key: str, ours: set[str]) -> bool:
        allowed, denied = (set(partition.get(f"{verb}{key}", "ALL").split(",")) for verb in ("Allow", "Deny"))
        return bool(allowed & {"ALL", *ours}) and not denied & ours

    groups = set() if partition.get("AllowGroups", "ALL") == "ALL" else _group_names()
    account = site.account or answers.default_account
    return (
        admits("Groups", groups) and admits("Accounts", {account}) and admits("Qos", {site.qos or "normal"})
    )


def _group_names() -> set[str]:
    names = set()
    for gid in {os.getgid(), *os.getgroups()}:
        with contextlib.suppress(KeyError):
            names.add(grp.getgrgid(gid).gr_name)
    return names
