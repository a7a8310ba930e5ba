"""The steps front end: Python classes that create each other and pass promises."""

# The functions that tasks call, by the names that instances store. Never change a key.
ENTRIES = {
    "step": "hpcflow.steps.step:run",
    "gather": "hpcflow.steps.gathering:run_gather",
    "publish": "hpcflow.steps.publishing:run_publish",
}
