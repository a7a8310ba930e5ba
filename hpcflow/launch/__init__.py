"""The command lines and environments of tasks with MPI ranks, a container image or software of their own."""
