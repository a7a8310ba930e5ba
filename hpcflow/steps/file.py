"""A path on the shared filesystem."""

from __future__ import annotations

import os
from pathlib import PosixPath
from typing import Any

from hpcflow.steps.execution import note_file


class File(PosixPath):
    """A file or folder that every node can see. It is made absolute when it is passed, and is not copied.

    It is a `pathlib.Path`. `resume --update` notices a change in its size or time.
    """

    _is_file_ = True

    def __reduce__(self) -> Any:
        path = os.path.abspath(self)
        note_file(path)
        return type(self), (path,)

    @classmethod
    def _serialize(cls, val: Any) -> Any:
        return cls(val) if issubclass(type(val), (str, PosixPath)) else val

    _deserialize = _serialize
