"""Command lines of the site file, with {placeholders}. No shell reads them."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from hpcflow.site.options import PLACEHOLDER
from hpcflow.util.errors import InputError, Problem, did_you_mean


def fill(template: str, values: Mapping[str, object], what: str) -> list[str]:
    """Its words. A placeholder for a list stands alone, and becomes any number of words."""
    try:
        words = shlex.split(template)
    except ValueError as error:
        raise InputError(Problem(f"{what} cannot be read: {str(error).lower()}.", template)) from None
    filled: list[str] = []
    for word in words:
        for name in PLACEHOLDER.findall(word):
            if name not in values:
                fix = did_you_mean(name, values, f"Choose from: {', '.join(values) or 'nothing'}.")
                raise InputError(Problem(f"{what} has no placeholder {{{name}}}.", fix))
            if isinstance(values[name], list) and word != f"{{{name}}}":
                raise InputError(Problem(f"in {what}, {{{name}}} must be a word of its own.", template))
        whole = PLACEHOLDER.fullmatch(word)
        if whole and isinstance(many := values[whole[1]], list):
            filled += many
        else:
            filled.append(PLACEHOLDER.sub(lambda match: str(values[match[1]]), word))
    return filled
