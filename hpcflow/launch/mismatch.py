"""A launcher that does not suit the MPI library starts N worlds of one rank, and reports success."""

from __future__ import annotations

from hpcflow.graph.outcomes import Outcome

_MARK = "wrong-MPI-launcher"
# A library reads these only when it finds no launcher and is about to run alone, and then it aborts:
# the first for MPICH and its descendants, the second for Open MPI up to 4. Neither is an address.
TRIPWIRES = (f"PMI_PORT={_MARK}", f"OMPI_MCA_ess_singleton_server=file:/{_MARK}")
_SIGNS = (
    _MARK,
    "PMI_Init returned",
    "unsupported PMI version",
    "not built with SLURM's PMI",
    "singletons will be started",  # Open MPI 5, which goes on
    "suspicious MPI execution environment",  # mpi4py, which goes on
)


def shows_mismatch(printed: str) -> bool:
    return any(sign in printed for sign in _SIGNS)


def mismatch(launcher: str, evidence: str = "") -> Outcome:
    text = (
        f"its ranks did not find each other{evidence}: `{launcher}` does not suit its MPI library.\n"
        "  `hpcflow doctor --mpi` finds a launcher that does, to name in the site file."
    )
    return Outcome("setup", error=text, then="fail")
