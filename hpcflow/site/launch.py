"""How programs are started: MPI, containers and software."""

from msgspec import Struct


class Launch(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pass
