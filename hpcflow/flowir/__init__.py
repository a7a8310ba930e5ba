"""The front end for ST4SD packages: FlowIR and DSL 2.0."""

# The functions that tasks call, by the names that instances store. Never change a key.
ENTRIES = {
    "task": "hpcflow.flowir.running.task:run",
    "loop": "hpcflow.flowir.running.loop:iterate",
    "observer": "hpcflow.flowir.running.observer:repeat",
    "nothing": "hpcflow.flowir.running.observer:do_nothing",
    "stage_hook": "hpcflow.flowir.running.stage_hook:watch",
    "input_ids": "hpcflow.flowir.running.interface:read_input_ids",
    "properties": "hpcflow.flowir.running.interface:read_properties",
}
