"""Fills the {fields} of a bash template with values, quoted in place so that they stay text.

The script stays readable, and can be run again by hand. Where no quoting is sure, a value is refused.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from hpcflow.shell.lexer import HereDocument, ShellScript

_FIELD = r"\{(?P<field>[A-Za-z_]\w*(?:\.\w+|\[[^\]{}]+\])*)(?::(?P<spec>[^{}]*))?\}"
_STAND_IN = "\N{OBJECT REPLACEMENT CHARACTER}"
_NO_QUOTING = {"`", "((", "$((", "${"}
_MAYBE_OPEN_SUBSTITUTION = re.compile(r"(?<!\\)(?:\$\((?![^()]*\))|\$\{(?![^{}]*\})|`)")
_UNQUOTABLE = (
    "it needs quoting, which is not possible in that place. "
    'Assign it first, as in x={name}, and use "$x" there'
)


def split_fields(template: str, is_known: Callable[[str], bool]) -> Iterator[tuple[str, str, str]]:
    """Split a template into triples: shell text, and the name and format of the field after it, if any.

    Braces may be doubled, as in Snakemake. Where none is, those that hold no name stand for themselves.
    """
    pattern = rf"\{{\{{|\}}\}}|{_FIELD}" if "{{" in template else _FIELD
    text, at = "", 0
    for match in re.finditer(pattern, template):
        text, at = text + template[at : match.start()], match.end()
        if not match["field"]:
            text += match[0][0]
        elif text.endswith("$") and not is_known(match["field"]):
            text += match[0]  # the shell's own ${NAME}
        else:
            yield text, match["field"], match["spec"] or ""
            text = ""
    yield text + template[at:], "", ""


class QuotedScript:
    """A bash script, built from alternating shell text and values."""

    def __init__(self) -> None:
        self.text = ""
        # The text with a stand-in for each value. It is alike for all tasks of a step, so it is lexed once.
        self._syntax = ""

    def add_syntax(self, text: str) -> None:
        self.text += text
        self._syntax += text

    def add_words(self, words: Sequence[str]) -> None:
        """Add a value. Raises ValueError where no quoting can keep its words from being run."""
        written = self._quoted(words)
        self.text += written
        # Later syntax depends only on whether there was a value, and on whether it started a new line.
        visible = written.rstrip("\n\t")
        self._syntax += (_STAND_IN if visible else "") + written[len(visible) :]

    def _quoted(self, words: Sequence[str]) -> str:
        joined = " ".join(words)
        if "\0" in joined:
            raise ValueError("it holds a NUL character")
        is_plain = all(shlex.quote(word) == word for word in words)
        if is_plain and "<<" not in self._syntax:
            return joined
        openers, document, in_doubt = _open_at_end(self._syntax)
        inside = openers[-1] if openers else ""
        if document:
            if document.delimiter in (self.text.rpartition("\n")[2] + joined).replace("\t", "").split("\n"):
                raise ValueError(f"it would end the here-document at {document.delimiter}")
            if not document.expands or is_plain:
                return joined
            if _MAYBE_OPEN_SUBSTITUTION.search(document.body):
                raise ValueError(_UNQUOTABLE)
            return re.sub(r"[\\$`]", r"\\\g<0>", joined)
        if is_plain or (inside == "#" and not in_doubt):
            return joined.replace("\n", " ")
        if in_doubt or not _NO_QUOTING.isdisjoint(openers) or self.text.endswith(("\\", "$")):
            raise ValueError(_UNQUOTABLE)
        if inside in ("'", "$'", '"'):
            return inside[-1] + shlex.quote(joined) + inside
        return shlex.join(words)


@lru_cache(maxsize=256)
def _open_at_end(text: str) -> tuple[list[str], HereDocument | None, bool]:
    """The constructs that `text` stops in: their openers, the here-document if any, and whether in doubt.

    The openers are outermost first, and stop at a backtick or a here-document, whose rules hold throughout.
    """
    script = ShellScript(text, bash=True)
    openers, document = [], None
    for construct in reversed(script.unclosed):
        openers.append(construct.opener)
        document = construct.document
        if construct.opener in ("`", "<<"):
            break
    return openers, document, _has_quoted_case(script)


def _has_quoted_case(script: ShellScript) -> bool:
    """Whether there is a "$(case ...)". The lexer takes the ) of a pattern for the substitution's end."""
    for start in (word.start + 1 for command in script.commands for word in command):
        first, *rest = script.pieces[start : start + 2]
        if first == "case" and rest and str(rest[0]).isspace():
            around = {each.opener for each in script.constructs if each.start <= start < each.end}
            if '"' in around and around.isdisjoint(("`", "<<")):
                return True
    return False
