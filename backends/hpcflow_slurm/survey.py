"""What a site file leaves open, read from the answers of one scontrol call."""

from __future__ import annotations

import grp
import os
import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from hpcflow.site.model import Node, Queue, Site
from hpcflow.site.placement import overlay, settings
from hpcflow.units import MIB, parse_time

QUESTIONS = "show config\nshow partition\nshow node\n"

Record = dict[str, str]


class Answers:
    def __init__(self, text: str) -> None:
        self.config: Record = dict(re.findall(r"^(\w+) *= (.*)$", text, re.MULTILINE))
        self.partitions = {record["PartitionName"]: record for record in _records(text, "PartitionName")}
        self.nodes: dict[str, list[Record]] = {}  # by partition
        for node in _records(text, "NodeName"):
            for name in node.get("Partitions", "").split(","):
                self.nodes.setdefault(name, []).append(node)

    def queue(self, name: str, stated: Queue) -> Queue:
        """What the cluster says of a partition, for the nodes that the stated settings choose."""
        partition = self.partitions.get(name)
        if partition is None:
            return Queue()
        sharing = partition.get("OverSubscribe", "")
        whole = "linear" in self.config.get("SelectType", "") or sharing == "EXCLUSIVE"
        whole = stated.whole_nodes if stated.whole_nodes is not None else whole
        records = [node for node in self.nodes.get(name, ()) if _is_chosen(node, stated)]
        nodes = _kinds(_node(record, partition, whole) for record in records)
        queue = Queue(
            nodes=nodes,
            whole_nodes=whole or None,
            default_time=_time(partition.get("DefaultTime", "")),
            max_time=_time(partition.get("MaxTime", "")),
            min_nodes=_number(partition, "MinNodes"),
            max_nodes=_number(partition, "MaxNodes"),
        )
        if not nodes:
            return queue
        if not nodes[0].memory:
            return replace(queue, sbatch={"mem": False})  # Slurm would refuse any figure
        return queue if whole else self._with_default_memory(queue, partition)

    def _with_default_memory(self, queue: Queue, partition: Record) -> Queue:
        usual = queue.nodes[0]
        for source in (partition, self.config):
            if each := _number(source, "DefMemPerCPU") or _number(source, "DefMemPerNode") // usual.cores:
                return replace(queue, default_memory=each * MIB)
        if "MEMORY" not in self.config.get("SelectTypeParameters", "").upper():
            return queue
        # Here a job that names no figure takes all of a node's memory, and so the whole node.
        share = min(node.memory // node.cores for node in queue.nodes) // MIB * MIB
        return replace(queue, default_memory=share, ask_memory=True)


def fill_in(site: Site, text: str, env: Mapping[str, str]) -> Site:
    """`site`, with the cluster's answers wherever it says nothing."""
    answers = Answers(text)
    config = answers.config
    site = replace(
        site,
        partition=site.partition or ("" if site.partitions else env.get("SBATCH_PARTITION", "")),
        contact=replace(
            site.contact,
            cluster=config.get("ClusterName", ""),
            version=config.get("SLURM_VERSION", ""),
            accounting="slurmdbd" in config.get("AccountingStorageType", ""),
        ),
    )
    if (most := config.get("MaxArraySize", "")).isdigit():
        size = min(site.limits.array_size or int(most), int(most))
        site.limits = replace(site.limits, array_size=max(size, 1))
        if most == "0":
            site.sbatch = {"array": False, **site.sbatch}
    partitions = {}
    # The default partition first; then those with no GPUs, which cost less.
    ranked = sorted(answers.partitions, key=lambda name: _rank(answers, name))
    for name in dict.fromkeys([*site.partitions, *ranked]):
        stated = settings(site, name)
        found = answers.queue(stated.partition, stated)
        if name not in site.partitions and (site.partitions or not _is_open(answers.partitions[name], site)):
            found = replace(found, automatic=False)
        partitions[name] = overlay(found, site.partitions.get(name, Queue()))
    profiles = dict(site.profiles)
    for name, profile in profiles.items():
        if profile.partition and not profile.nodes and (profile.constraint or profile.gpu_type):
            stated = settings(site, profile.partition, name)
            if not site.partitions.get(profile.partition, profile).nodes:
                profiles[name] = replace(profile, nodes=answers.queue(stated.partition, stated).nodes)
    return replace(site, partitions=partitions, profiles=profiles)


def _records(text: str, first_key: str) -> list[Record]:
    lines = re.findall(rf"^(?:scontrol: )*({first_key}=.*)$", text, re.MULTILINE)
    # Reversed, so that a key's first mention counts: free text, such as a node's Reason, comes late.
    return [dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line))) for line in lines]


def _number(record: Record, key: str) -> int:
    value = record.get(key, "")
    return int(value) if value.isdecimal() else 0


def _time(text: str) -> float:
    return parse_time(text) if re.fullmatch(r"(\d+-)?\d+:\d+:\d+", text) else 0


def _gpus(node: Record) -> list[tuple[str, int]]:
    """The type and count of each entry in `gpu:a100:4(S:0-1),gpu:2`."""
    entries = re.findall(r"(?:^|,)gpu(?::([^:,(]+))??:(\d+)(?=$|[,(])", node.get("Gres", ""))
    return [(kind, int(count)) for kind, count in entries]


def _is_chosen(node: Record, stated: Queue) -> bool:
    if stated.gpu_type and stated.gpu_type not in dict(_gpus(node)):
        return False
    # Only plain conjunctions are understood. Any other constraint leaves all nodes in.
    wanted = re.split("[&,]", stated.constraint) if re.fullmatch(r"[\w.&,-]+", stated.constraint) else ()
    return set(wanted) <= set(node.get("AvailableFeatures", "").split(","))


def _node(record: Record, partition: Record, whole: bool) -> Node:
    cpus = _number(record, "CPUEfctv") or _number(record, "CPUTot")
    cpus = min(cpus, _number(partition, "MaxCPUsPerNode") or cpus)
    cores = _number(record, "Sockets") * _number(record, "CoresPerSocket")
    if whole and _number(record, "CPUTot") > cores:
        cpus //= _number(record, "ThreadsPerCore") or 1  # a task for each core, not each hardware thread
    megabytes = _number(record, "RealMemory") - _number(record, "MemSpecLimit")
    megabytes = min(megabytes, _number(partition, "MaxMemPerNode") or megabytes)
    return Node(
        cores=max(cpus, 1),
        memory=megabytes * MIB if megabytes > 1 else 0,  # 1 is Slurm's figure where none was configured
        gpus=sum(count for _, count in _gpus(record)),
    )


def _kinds(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """The kinds of node, commonest first. Memory within a tenth of the smallest counts as the same."""
    kinds: list[list[Node]] = []
    for node in sorted(nodes, key=lambda node: (node.cores, node.gpus, node.memory)):
        least = kinds[-1][0] if kinds else Node()
        if (node.cores, node.gpus) == (least.cores, least.gpus) and node.memory <= least.memory * 1.1:
            kinds[-1].append(node)
        else:
            kinds.append([node])
    return tuple(replace(kind[0], count=len(kind)) for kind in sorted(kinds, key=len, reverse=True))


def _rank(answers: Answers, name: str) -> tuple[bool, bool]:
    has_gpus = any(_gpus(node) for node in answers.nodes.get(name, ()))
    return answers.partitions[name].get("Default") != "YES", has_gpus


def _is_open(partition: Record, site: Site) -> bool:
    """Whether a job may be sent to a partition that nobody named."""
    if partition.get("Default") == "YES":
        return True
    expected = {"State": "UP", "Hidden": "NO", "RootOnly": "NO", "ReqResv": "NO"}
    if any(partition.get(key, value) != value for key, value in expected.items()):
        return False
    groups = {"ALL"}
    if partition.get("AllowGroups", "ALL") != "ALL":
        groups = {name for gid in {os.getgid(), *os.getgroups()} if (name := _group_name(gid))}
    allowed = (
        ("AllowGroups", groups),
        ("AllowAccounts", {site.account}),
        ("AllowQos", {site.qos or "normal"}),
    )
    return all({"ALL", *ours} & set(partition.get(key, "ALL").split(",")) for key, ours in allowed)


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return ""
