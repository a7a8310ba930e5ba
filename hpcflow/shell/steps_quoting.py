"""Fills values into a shell line so that they stay text, inside quotes or out."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator, Sequence

_FIELD = r"\{(?P<field>[A-Za-z_]\w*(?:\.\w+|\[[^\]{}]+\])*)(?::(?P<spec>[^{}]*))?\}"
_SYNTAX = re.compile(
    r"""\\.|\$\(\(|\(\(|\)\)|\$[({']|(?<![^\s;])\#|<<<|\bcase(?=\s)"""
    r"""|<<-?[ \t]*(?P<quote>['"\\]?)(?P<end>\w+)['"]?|[()}'"`\n]""",
    re.DOTALL,
)
_CLOSERS = {"'": "'", "$'": "'", '"': '"', "`": "`", "#": "\n", "${": "}"}
_CLOSERS |= {"(": ")", "$(": ")", "((": "))", "$((": "))"}
_NO_QUOTING = {"`", "((", "$((", "${"}
_SUBSTITUTION = re.compile(r"(?<!\\)(?:\$\((?![^()]*\))|\$\{(?![^{}]*\})|`)")  # one that may be open
_UNQUOTABLE = (
    "it needs quoting, which is not possible in that place. "
    'Assign it first, as in x={name}, and use "$x" there'
)


def split(template: str, is_known: Callable[[str], bool]) -> Iterator[tuple[str, str, str]]:
    """Shell text, then the field and format that follow it.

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


class Line:
    """A shell script as it is written, with enough of its syntax followed to know what is open."""

    def __init__(self) -> None:
        self.text = ""
        self._open: list[str] = []
        self._documents: list[tuple[str, bool]] = []  # each here-document's last line, and if it expands
        self._document_at = 0
        self._is_lost = False  # the ) of a case pattern looks like the end of a substitution

    def add_syntax(self, text: str) -> None:
        at = len(self.text)
        self.text += text
        while True:
            inside = self._open[-1] if self._open else ""
            if inside == "<<":
                last = re.compile(rf"^\t*{self._documents[0][0]}$", re.MULTILINE).search(self.text, at)
                if not last:
                    return
                at = last.end()
                del self._open[-1], self._documents[0]
            elif match := _SYNTAX.search(self.text, at):
                at = match.start() + self._follow(inside, match)
            else:
                return

    def _follow(self, inside: str, match: re.Match[str]) -> int:
        """Take in a token, and return how much of it was used."""
        token, closer = match[0], _CLOSERS.get(inside)
        if closer and token.startswith(closer):
            self._open.pop()
            return 0 if inside == "#" else len(closer)
        if inside in ("'", "#"):
            return 1
        if inside in ("$'", "`") or (inside == '"' and token not in ("$(", "$((", "${", "`")):
            return 2 if token[0] == "\\" else 1
        if token == "case":
            self._is_lost |= '"' in self._open
        elif token in _CLOSERS:
            self._open.append(token)
        elif match["end"] and not inside.endswith("(("):
            self._documents.append((match["end"], not match["quote"]))
        elif token == "\n" and self._documents:
            self._open.append("<<")
            self._document_at = match.end()
        return len(token)

    def add_words(self, words: Sequence[str]) -> None:
        """Raises ValueError where no quoting can keep them from being run."""
        inside, joined = self._open[-1] if self._open else "", " ".join(words)
        if "\0" in joined:
            raise ValueError("it holds a NUL character")
        is_plain = all(shlex.quote(word) == word for word in words)
        if inside == "<<":
            last, expands = self._documents[0]
            if last in (self.text.rpartition("\n")[2] + joined).replace("\t", "").split("\n"):
                raise ValueError(f"it would end the here-document at {last}")
            if expands and not is_plain and _SUBSTITUTION.search(self.text, self._document_at):
                raise ValueError(_UNQUOTABLE)
            self.text += re.sub(r"[\\$`]", r"\\\g<0>", joined) if expands else joined
        elif inside == "#" and not self._is_lost:
            self.text += joined.replace("\n", " ")
        elif is_plain:
            self.text += joined
        elif self._is_lost or _NO_QUOTING & set(self._open) or self.text.endswith(("\\", "$")):
            raise ValueError(_UNQUOTABLE)
        elif inside in ("'", "$'", '"'):
            self.text += _CLOSERS[inside] + shlex.quote(joined) + inside
        else:
            self.text += shlex.join(words)
