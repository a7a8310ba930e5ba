"""A site's settings, with times in seconds and sizes in bytes. Zero means no limit, or not known.

A field here is a key of the site file: `reading` learns from its type how to read it.
"""

from typing import Literal

from msgspec import Struct

from hpcflow.graph.resources import Software
from hpcflow.site.amounts import JobTime, Seconds, Size
from hpcflow.site.dask import Dask
from hpcflow.site.launch import Launch


class Limits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    submitted_jobs: int = 0  # pending and running, each array element counted
    array_size: int = 0
    file_operations: int = 1000  # a second, for head and runners together


class Timing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    poll: Seconds = 60  # between questions to the scheduler
    soonest_poll: Seconds = 5  # the same, when a runner is silent or a job is overdue
    idle: Seconds = 30  # how long a runner waits for work
    grace: Seconds = 30  # how long a file may take to appear on another host
    heartbeat: Seconds = 15  # between a busy runner's signs of life
    silence: Seconds = 900  # a runner that is silent for this long is lost, even if its job is listed
    refusals: Seconds = 600  # how long to retry refused submissions while the user has no job queued
    command: Seconds = 60  # how long one scheduler command may take


class Renamed(Struct, frozen=True):
    rename: str


# By long name. True adds a bare flag, and False omits an option.
Options = dict[str, str | bool | Renamed]


class Node(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What jobs can use of one kind of node."""

    cores: int = 0
    memory: Size = 0
    gpus: int | None = None  # None where that is not known
    count: int = 0


class Queue(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A partition, or a profile, whose settings are laid over a partition's."""

    partition: str = ""  # for a partition, the scheduler's name where that differs from ours
    account: str = ""
    qos: str = ""
    constraint: str = ""
    gpu_type: str = ""
    nodes: tuple[Node, ...] = ()  # the usual kind first
    whole_nodes: bool | None = None
    default_memory: Size = 0  # for each core of a job that asks for none
    ask_memory: bool = False  # ask for that default outright
    min_time: JobTime = 0
    default_time: JobTime = 0
    max_time: JobTime = 0
    min_nodes: int = 0
    max_nodes: int = 0
    spread: int = 0  # the most nodes that a job takes just to hold more runners
    submitted_jobs: int = 0
    automatic: bool | None = None  # False keeps a partition for the tasks that name it
    setup: tuple[str, ...] = ()
    sbatch: Options = {}


class Rule(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the tasks whose names match a pattern get, in place of what they ask for."""

    profile: str = ""
    cpus: int = 0
    memory: Size = 0
    gpus: int | None = None
    time: JobTime = 0
    image: str = ""
    software: Software | None = None
    launcher: str = ""


class HeadJob(Struct, frozen=True, kw_only=True, omit_defaults=True):
    job: bool = False  # run the head as a batch job, which hands over to a successor before its limit
    time: JobTime = 0  # by default the partition's limit
    memory: Size = 0
    profile: str = ""


class Slurm(Struct, frozen=True, kw_only=True, omit_defaults=True):
    interface: Literal["commands", "pyslurm"] = "commands"
    keep_variables: tuple[str, ...] = ()  # patterns of SLURM_* and SBATCH_* names to pass on


class Contact(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the survey reached the scheduler, so that any later process reaches the same one."""

    variables: dict[str, str] = {}  # an empty value means unset
    programs: str = ""  # the folder of its commands
    cluster: str = ""
    version: str = ""
    accounting: bool = False
    accounts: tuple[str, ...] = ()  # the user's


class Site(Struct, kw_only=True, omit_defaults=True):
    name: str = ""
    description: str = ""
    backend: str = "fork"
    python: str = ""  # the Python to use on nodes; by default the head's
    account: str = ""
    qos: str = ""
    partition: str = ""  # tried first
    setup: tuple[str, ...] = ()  # shell lines that each job runs before its runner
    sbatch: Options = {}
    limits: Limits = Limits()
    timing: Timing = Timing()
    partitions: dict[str, Queue] = {}  # in order of preference
    profiles: dict[str, Queue] = {}
    tasks: dict[str, Rule] = {}  # by pattern of task names
    head: HeadJob = HeadJob()
    launch: Launch = Launch()
    dask: Dask = Dask()
    slurm: Slurm = Slurm()
    contact: Contact = Contact()


NOT_IN_FILES = ("contact",)
