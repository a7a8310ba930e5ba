"""Exceptions, as the user's own frames."""

from __future__ import annotations

import linecache
import os
import traceback
from importlib.util import decode_source

from hpcflow.pytask.importing import active_code

_OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen importlib")


def user_traceback(error: BaseException) -> str:
    """Python's own report without hpcflow's frames. Lines are shown as they were at the launch."""
    report = traceback.TracebackException.from_exception(error, lookup_lines=False)
    code = active_code()
    files = code.sources.texts if code else {}
    reports = [report]
    for each in reports:
        each.stack[:] = [frame for frame in each.stack if not frame.filename.startswith(_OURS)]
        for path in {frame.filename for frame in each.stack} & files.keys():
            lines = decode_source(files[path]).split("\n")
            linecache.cache[path] = (len(files[path]), None, [f"{line}\n" for line in lines], path)
        reports += filter(
            None, [each.__cause__, each.__context__, *(getattr(each, "exceptions", None) or ())]
        )
    return "".join(report.format()).rstrip()
