"""The runner, which is our process inside a job, and its workers.

In the runner: `core`, `parcel_run` and `hold_back` are pure and decide; `loop` and `worker_pool` do the I/O.
In a worker: `worker` runs a parcel, `context` is what each task gets, and `spawn` starts its programs.
For a task with software, ranks or an image: `launcher`, and for its Python the `subprocess_*` files.
"""
