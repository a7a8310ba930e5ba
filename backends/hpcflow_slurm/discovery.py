"""Filling in what a site file leaves open, from the output of one scontrol call."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import re
from collections.abc import Iterable, Mapping
from functools import partial

import msgspec
from msgspec.structs import replace

from hpcflow.site.model import Limits, NodeType, Partition, Site
from hpcflow.site.placement import least, overlay, partition_settings
from hpcflow.util.units import MIB, parse_time
from hpcflow_slurm.connection import connection_of

Fields = dict[str, str]


def scontrol_input() -> str:
    """The commands for scontrol's stdin. One process runs them all."""
    commands = "show config\nshow partition\nshow node\n"
    with contextlib.suppress(KeyError):  # a user with no name has no accounts either
        commands += f"show assoc_mgr users={pwd.getpwuid(os.getuid()).pw_name} flags=assoc,qos\n"
    return commands


class ScontrolOutput:
    """The configuration, partitions, nodes, QoS and associations that scontrol printed."""

    def __init__(self, text: str) -> None:
        self.config: Fields = dict(re.findall(r"^(\w+) *= (.*)$", text, re.MULTILINE))
        self.partitions = {record["PartitionName"]: record for record in _records(text, "PartitionName")}
        self.nodes: dict[str, list[Fields]] = {}  # by partition
        for node in _records(text, "NodeName"):
            for name in node.get("Partitions", "").split(","):
                self.nodes.setdefault(name, []).append(node)
        self.qos = {record["QOS"].partition("(")[0]: record for record in _records(text, "QOS")}
        ours = f"({os.getuid()})"
        self._associations = [
            r for r in _records(text, "ClusterName") if r.get("UserName", "").endswith(ours)
        ]

    @property
    def enforces_limits(self) -> bool:
        return "limits" in self.config.get("AccountingStorageEnforce", "")

    @property
    def default_account(self) -> str:
        return next((r.get("Account", "") for r in self._associations if r.get("DefAssoc") == "Yes"), "")

    @property
    def accounts(self) -> list[str]:
        return sorted({record.get("Account", "") for record in self._associations})

    def association(self, account: str, partition: str = "") -> Fields:
        """This user's limits in an account: those for the partition if there are any, else those for all."""
        account = account.lower() or self.default_account
        found = {r.get("Partition"): r for r in self._associations if r.get("Account") == account}
        return found.get(partition) or found.get("", {})


def _number(record: Fields, key: str) -> int:
    """A record's number, or zero if it has none. A limit may be followed by its use, as in `5(2)`."""
    value = record.get(key, "").partition("(")[0]
    return int(value) if value.isdecimal() else 0


def _records(text: str, first_key: str) -> list[Fields]:
    """The `Key=Value` pairs of each line that starts with `first_key`."""
    lines = re.findall(rf"^(?:scontrol: )*({first_key}=.*)$", text, re.MULTILINE)
    # Reversed, so that a key's first mention counts: free text, such as a node's Reason, comes late.
    return [dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line))) for line in lines]


def fill_in(site: Site, text: str, env: Mapping[str, str]) -> Site:
    """`site`, with what scontrol printed wherever it says nothing."""
    cluster = ScontrolOutput(text)
    config = cluster.config
    connection = replace(
        connection_of(site),
        cluster=config.get("ClusterName", ""),
        version=config.get("SLURM_VERSION", ""),
        accounting="slurmdbd" in config.get("AccountingStorageType", ""),
        accounts=tuple(cluster.accounts),
    )
    site = replace(
        site,
        account=site.account or env.get("SBATCH_ACCOUNT", ""),
        qos=site.qos or env.get("SBATCH_QOS", ""),
        partition=site.partition or ("" if site.partitions else env.get("SBATCH_PARTITION", "")),
        connection=msgspec.to_builtins(connection),
    )
    site.limits = _limits(cluster, site)
    if config.get("MaxArraySize") == "0":
        options = {"array": False, **site.backend_keys.get("sbatch", {})}
        site.backend_keys = {**site.backend_keys, "sbatch": options}
    return replace(site, partitions=_partitions(cluster, site), profiles=_profiles(cluster, site))


def _limits(cluster: ScontrolOutput, site: Site) -> Limits:
    limits = site.limits
    if "MaxArraySize" in cluster.config:
        most = max(_number(cluster.config, "MaxArraySize"), 1)
        limits = replace(limits, array_size=min(limits.array_size or most, most))
    if cluster.enforces_limits and not limits.submitted_jobs:
        limits = replace(limits, submitted_jobs=_number(cluster.association(site.account), "MaxSubmitJobs"))
    return limits


def _partitions(cluster: ScontrolOutput, site: Site) -> dict[str, Partition]:
    """The site file's partitions, followed by the cluster's others."""
    partitions = {}
    for name in dict.fromkeys([*site.partitions, *sorted(cluster.partitions, key=partial(_rank, cluster))]):
        found = _queue(cluster, partition_settings(site, name))
        if name not in site.partitions and (site.partitions or not _is_open(cluster, name, site)):
            found = replace(found, automatic=False)
        partitions[name] = overlay(found, site.partitions.get(name, Partition()))
    return partitions


def _profiles(cluster: ScontrolOutput, site: Site) -> dict[str, Partition]:
    """A profile's constraint, GPU type and QoS can give it other nodes and times than its partition's."""
    profiles = dict(site.profiles)
    for name, profile in site.profiles.items():
        if profile.partition:
            found = _queue(cluster, partition_settings(site, profile.partition, name))
            stated = site.partitions.get(profile.partition, Partition())
            own = Partition(
                nodes=() if stated.nodes else found.nodes,
                max_time=0 if stated.max_time and not profile.qos else found.max_time,
            )
            profiles[name] = overlay(own, profile)
    return profiles


def _queue(cluster: ScontrolOutput, stated: Partition) -> Partition:
    """What the cluster says of a partition, for the nodes and the QoS that the stated settings choose."""
    partition = cluster.partitions.get(stated.partition)
    if partition is None:
        return Partition()
    whole = "linear" in cluster.config.get("SelectType", "") or partition.get("OverSubscribe") == "EXCLUSIVE"
    whole = whole if stated.whole_nodes is None else stated.whole_nodes
    records = [node for node in cluster.nodes.get(stated.partition, ()) if _is_chosen(node, stated)]
    queue = Partition(
        nodes=_kinds(_node(record, partition, whole) for record in records),
        whole_nodes=whole or None,
        default_time=_time(partition.get("DefaultTime", "")),
        max_time=_time(partition.get("MaxTime", "")),
        min_nodes=_number(partition, "MinNodes"),
        max_nodes=_number(partition, "MaxNodes"),
    )
    if cluster.enforces_limits:
        queue = _within_policy(queue, cluster, stated)
    return _with_memory(queue, cluster, partition) if queue.nodes else queue


def _within_policy(queue: Partition, cluster: ScontrolOutput, stated: Partition) -> Partition:
    """`queue`, within the limits on time and nodes that its QoS and the user's association set."""
    partition = cluster.partitions[stated.partition]
    allowed = partition.get("AllowQos", "ALL")
    choices = [stated.qos] if stated.qos else list(cluster.qos) if allowed == "ALL" else allowed.split(",")
    # In Slurm's order: the first of these that has a limit sets it.
    policies = [
        cluster.qos.get(partition.get("QoS", ""), {}),
        cluster.qos.get(choices[0], {}) if len(choices) == 1 else {},
        cluster.association(stated.account, stated.partition),
    ]
    minutes = next(filter(None, (_number(policy, "MaxWallPJ") for policy in policies)), 0)
    nodes = re.findall(r"\bnode=(\d+)", " ".join(policy.get("MaxTRESPJ", "") for policy in policies))
    queue = replace(
        queue,
        max_time=least(queue.max_time, 60 * minutes),
        max_nodes=least(queue.max_nodes, int(nodes[0]) if nodes else 0),
    )
    # Slurm does not name a user's default QoS. The likeliest may shorten a job, but refuses no task.
    if len(choices) > 1 and (likely := 60 * _number(cluster.qos.get("normal", {}), "MaxWallPJ")):
        return replace(queue, default_time=least(queue.default_time, queue.max_time, likely))
    return queue


def _with_memory(queue: Partition, cluster: ScontrolOutput, partition: Fields) -> Partition:
    """`queue`, with the memory that a job gets if it asks for none."""
    usual = queue.nodes[0]
    if not usual.memory:
        return replace(queue, backend_keys={"sbatch": {"mem": False}})  # Slurm would refuse any figure
    if queue.whole_nodes:
        return queue
    for source in (partition, cluster.config):
        if each := _number(source, "DefMemPerCPU") or _number(source, "DefMemPerNode") // usual.cores:
            return replace(queue, default_memory=each * MIB)
    if "MEMORY" not in cluster.config.get("SelectTypeParameters", "").upper():
        return queue
    # Here a job that names no figure takes all of a node's memory, and so the whole node.
    share = min(node.memory // node.cores for node in queue.nodes) // MIB * MIB
    return replace(queue, default_memory=share, ask_memory=True)


def _time(text: str) -> float:
    return parse_time(text) if re.fullmatch(r"(\d+-)?\d+:\d+:\d+", text) else 0


def _gpus(node: Fields) -> list[tuple[str, int]]:
    """The type and count of each entry in `gpu:a100:4(S:0-1),gpu:2`."""
    entries = re.findall(r"(?:^|,)gpu(?::([^:,(]+))??:(\d+)(?=$|[,(])", node.get("Gres", ""))
    return [(kind, int(count)) for kind, count in entries]


def _is_chosen(node: Fields, stated: Partition) -> bool:
    """Whether a node has the GPU type and the features that the site file asks for."""
    if stated.gpu_type and stated.gpu_type not in dict(_gpus(node)):
        return False
    # Only plain conjunctions are understood. Any other constraint leaves all nodes in.
    wanted = re.split("[&,]", stated.constraint) if re.fullmatch(r"[\w.&,-]+", stated.constraint) else ()
    return set(wanted) <= set(node.get("AvailableFeatures", "").split(","))


def _node(record: Fields, partition: Fields, whole: bool) -> NodeType:
    """What a job in a partition can use of a node."""
    cpus = _number(record, "CPUEfctv") or _number(record, "CPUTot")
    cpus = min(cpus, _number(partition, "MaxCPUsPerNode") or cpus)
    cores = _number(record, "Sockets") * _number(record, "CoresPerSocket")
    if whole and _number(record, "CPUTot") > cores:
        cpus //= _number(record, "ThreadsPerCore") or 1  # a task for each core, not each hardware thread
    megabytes = _number(record, "RealMemory") - _number(record, "MemSpecLimit")
    megabytes = min(megabytes, _number(partition, "MaxMemPerNode") or megabytes)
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


def _rank(cluster: ScontrolOutput, name: str) -> tuple[bool, bool]:
    """The default partition comes first; then those with no GPUs, which cost less."""
    has_gpus = any(_gpus(node) for node in cluster.nodes.get(name, ()))
    return cluster.partitions[name].get("Default") != "YES", has_gpus


def _is_open(cluster: ScontrolOutput, name: str, site: Site) -> bool:
    """Whether a job may be sent to a partition that nobody named."""
    partition = cluster.partitions[name]
    if partition.get("Default") == "YES":
        return True
    usual = {"State": "UP", "Hidden": "NO", "RootOnly": "NO", "ReqResv": "NO", "PreemptMode": "OFF"}
    if any(partition.get(key, value) != value for key, value in usual.items()):
        return False

    def admits(key: str, ours: set[str]) -> bool:
        allowed, denied = (set(partition.get(f"{verb}{key}", "ALL").split(",")) for verb in ("Allow", "Deny"))
        return bool(allowed & {"ALL", *ours}) and not denied & ours

    groups = set() if partition.get("AllowGroups", "ALL") == "ALL" else _group_names()
    account = site.account or cluster.default_account
    return (
        admits("Groups", groups) and admits("Accounts", {account}) and admits("Qos", {site.qos or "normal"})
    )


def _group_names() -> set[str]:
    names = set()
    for gid in {os.getgid(), *os.getgroups()}:
        with contextlib.suppress(KeyError):
            names.add(grp.getgrgid(gid).gr_name)
    return names
