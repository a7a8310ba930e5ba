"""`python -m hpcflow`, for where the command is not on the PATH."""

from hpcflow.cli import main

main()
