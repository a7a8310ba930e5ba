"""How a run is to be carried out, as the user asked."""

from __future__ import annotations

from msgspec import Struct


class RunOptions(Struct, kw_only=True):
    site: str = ""
    backend: str = ""
    instance: str = ""
    slots: int = 0
    keep_going: bool = False
    retries: int | None = None
    detach: bool = False
    dry_run: bool = False
