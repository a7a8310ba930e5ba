"""Settings of the Dask backend."""

from typing import Any

from msgspec import Struct

from hpcflow.site.amounts import JobTime, Seconds, Size


class Workers(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One kind of worker."""

    cores: int = 0
    memory: Size = 0
    gpus: int = 0
    walltime: JobTime = 0
    queue: str = ""
    account: str = ""
    options: dict[str, Any] = {}  # keyword arguments of the dask-jobqueue class


class Tls(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The files with which a client reaches an existing scheduler."""

    ca_file: str = ""
    cert: str = ""
    key: str = ""


class Dask(Workers, frozen=True, kw_only=True, omit_defaults=True):
    """With neither `address` nor `cluster`, a LocalCluster."""

    address: str = ""  # of an existing scheduler, or the path of its scheduler file
    tls: Tls = Tls()
    cluster: str = ""  # a class of dask-jobqueue
    kinds: dict[str, Workers] = {}  # further kinds, each laid over the usual one
    host: str = ""  # where the scheduler listens; by default this host's name
    interface: str = ""  # the same, by network interface
    port: int = 0
    worker_interface: str = ""
    dashboard: str = ""  # "host:port"
    connect_within: Seconds = 120  # from the start of a worker's process
    queue_poll: Seconds = 60  # between questions to the batch system, while worker jobs wait
