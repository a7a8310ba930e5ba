"""Tasks with ranks, an image or software of their own. No other task imports any of this.

attempt     joins the parts, in the order software, launcher, container, program
software    modules, environments and set-up lines, run once a runner and kept on the `shelf`
mpi         the launcher's words; `mismatch` notices one that does not suit the MPI library
containers  the container's words, with its `binds` and `images`
hosting     runs a Python task in another process, the `guest`, through a `channel`
probe       finds the launchers that work in a job
"""
