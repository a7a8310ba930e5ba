"""Workflows with branches, loops and generators: `import hpcflow.branching as tb`."""

from hpcflow.branching.members import (
    _if,
    branch,
    define,
    dynamical_workflow_generator,
    dynamical_workflow_generator_task,
    fixedpoint,
    jump,
    subworkflow,
    task,
    var,
)
from hpcflow.branching.nodes import Node, node
from hpcflow.branching.references import Phi
from hpcflow.branching.roots import Runner
from hpcflow.branching.running import checkpoint, comm
from hpcflow.branching.workflows import workflow
from hpcflow.graph.resources import Resources, Software

__all__ = [
    "Node",
    "Phi",
    "Resources",
    "Runner",
    "Software",
    "_if",
    "branch",
    "checkpoint",
    "comm",
    "define",
    "dynamical_workflow_generator",
    "dynamical_workflow_generator_task",
    "fixedpoint",
    "jump",
    "node",
    "subworkflow",
    "task",
    "var",
    "workflow",
]

# The functions that tasks call, by the names that instances store. Never change a key.
ENTRIES = {
    "evaluate": "hpcflow.branching.evaluator:evaluate",
    "call": "hpcflow.branching.entries:call",
    "generate": "hpcflow.branching.entries:generate",
    "gather": "hpcflow.branching.entries:gather",
    "fail": "hpcflow.branching.entries:fail",
}
