"""The records in scontrol's description of a cluster."""

from __future__ import annotations

import contextlib
import os
import pwd
import re

Record = dict[str, str]


def questions() -> str:
    questions = "show config\nshow partition\nshow node\n"
    with contextlib.suppress(KeyError):  # a user with no name has no accounts either
        questions += f"show assoc_mgr users={pwd.getpwuid(os.getuid()).pw_name} flags=assoc,qos\n"
    return questions


class Answers:
    def __init__(self, text: str) -> None:
        self.config: Record = dict(re.findall(r"^(\w+) *= (.*)$", text, re.MULTILINE))
        self.partitions = {record["PartitionName"]: record for record in _records(text, "PartitionName")}
        self.nodes: dict[str, list[Record]] = {}  # by partition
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

    def association(self, account: str, partition: str = "") -> Record:
        """This user's limits in an account: those for the partition if there are any, else those for all."""
        account = account.lower() or self.default_account
        found = {r.get("Partition"): r for r in self._associations if r.get("Account") == account}
        return found.get(partition) or found.get("", {})


def number(record: Record, key: str) -> int:
    """Zero where there is none. A limit may be followed by its use, as in `5(2)`."""
    value = record.get(key, "").partition("(")[0]
    return int(value) if value.isdecimal() else 0


def _records(text: str, first_key: str) -> list[Record]:
    lines = re.findall(rf"^(?:scontrol: )*({first_key}=.*)$", text, re.MULTILINE)
    # Reversed, so that a key's first mention counts: free text, such as a node's Reason, comes late.
    return [dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line))) for line in lines]
