"""How a run is to be carried out, as the user asked."""

from __future__ import annotations

import os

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

    @property
    def site_file(self) -> str:
        """The site, as it can be found from any folder."""
        name = self.site or os.environ.get("HPCFLOW_SITE", "")
        return os.path.abspath(name) if os.path.isfile(name) else name
