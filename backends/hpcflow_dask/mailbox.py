"""The files through which heads, on any host, talk to a keeper."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from hpcflow.backend import JobArray, JobKey, Listed
from hpcflow.instance.files import write_whole
from hpcflow.instance.logs import append_lines, read_whole_lines
from hpcflow.site.model import Site

PREFIX = "dask-"
BEAT = 10  # the most seconds between a keeper's reports


class Charter(Struct):
    site: Site
    head: str  # the process that started the keeper


class Start(Struct, tag=True):
    token: str
    count: int
    kind: str
    cores: int


class Cancel(Struct, tag=True):
    ids: list[str]
    pending_only: bool


class Finish(Struct, tag=True):
    """No more jobs will come."""


Order = Start | Cancel | Finish
_ORDERS: msgspec.json.Decoder[Order] = msgspec.json.Decoder(Order)


class Report(Struct, kw_only=True):
    beat: int = 0
    offset: int = 0  # up to which the orders are read
    jobs: list[Listed] = []
    cleanup: list[str] = []  # the command that ends the workers' batch jobs, should the keeper die


def job_ids(token: str, count: int) -> list[str]:
    return [f"{token}_{index}" for index in range(count)]


def key_of(job_id: str) -> JobKey:
    token, _, index = job_id.rpartition("_")
    return token, int(index)


class Mailbox:
    """One keeper's folder, inside the private folder of the jobs. It is removed when the keeper ends."""

    def __init__(self, jobs: str, name: str) -> None:
        self.jobs, self.name = jobs, name
        self.folder = f"{jobs}/{name}"

    @classmethod
    def create(cls, jobs: str, charter: Charter) -> Mailbox:
        box = cls(jobs, PREFIX + os.urandom(4).hex())
        os.mkdir(box.folder, 0o700)
        box.write("charter", msgspec.json.encode(charter))
        # So that no host remembers "not found".
        box.write("orders", b"")
        box.post(Report())
        return box

    @classmethod
    def all_in(cls, jobs: str) -> Iterator[Mailbox]:
        return (cls(jobs, name) for name in os.listdir(jobs) if name.startswith(PREFIX))

    def write(self, name: str, data: bytes) -> None:
        write_whole(f"{self.folder}/{name}", [data], 0o600)

    def read(self, name: str) -> bytes:
        with open(f"{self.folder}/{name}", "rb") as file:
            return file.read()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def charter(self) -> Charter:
        return msgspec.json.decode(self.read("charter"), type=Charter)

    def describe(self, array: JobArray) -> None:
        # Pickled, since a path or a variable need not be valid text.
        self.write(array.token, pickle.dumps((array.command, dict(array.env))))

    def order(self, order: Order) -> None:
        append_lines(f"{self.folder}/orders", [order])

    def orders(self, offset: int) -> tuple[list[Order], int]:
        data, orders = read_whole_lines(f"{self.folder}/orders", offset), []
        for line in data.split(b"\n"):
            with contextlib.suppress(ValueError):  # empty, or torn by a head that died
                orders.append(_ORDERS.decode(line))
        return orders, offset + len(data)

    def post(self, report: Report) -> None:
        self.write("report", msgspec.json.encode(report))

    def report(self) -> Report:
        """The keeper's last report, with the jobs that it has yet to hear of."""
        report = msgspec.json.decode(self.read("report"), type=Report)
        for order in self.orders(report.offset)[0]:
            if isinstance(order, Start):
                report.jobs += (Listed(job, "pending") for job in job_ids(order.token, order.count))
        return report
