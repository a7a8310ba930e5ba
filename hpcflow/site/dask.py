"""Settings of the Dask backend."""

from msgspec import Struct


class Dask(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pass
