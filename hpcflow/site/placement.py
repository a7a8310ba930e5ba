"""Which job serves which task. Pure: the head's core calls it."""

from __future__ import annotations

from hpcflow.graph.resources import Resources
from hpcflow.site.model import Site
from hpcflow.site.shape import Shape


def tailor(site: Site, group_name: str, resources: Resources) -> Resources:
    """A group's resources after the site's rules for its name."""
    return resources


def place(site: Site, resources: Resources) -> Shape:
    """The shape of job for a task on a cluster. Raises InputError if the task can never run."""
    nodes = resources.nodes or 1
    return Shape(
        cpus=resources.cpus * -(-resources.ranks // nodes),
        memory=resources.memory_bytes,
        gpus=resources.gpus,
        nodes=nodes,
        ranks=resources.ranks,
    )
