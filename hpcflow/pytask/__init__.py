"""The user's Python code and objects, for both Python front ends.

sources      read the script and the modules beside it, and keep them in the instance
importing    run that copy: `import_script` when a workflow is loaded, `open_code` in a worker
values       objects, functions and classes to `Value` and back
paths        paths into the instance, as they are packed
promised     outputs that hold promises of other outputs
visiting     unpacking in a process with code of its own, such as a notebook's
fingerprints digests of objects and of code, equal in every process
tracebacks   an exception as the user's own frames
"""
