"""Puts data into a line of shell so that it stays data.

A line has a HOLE wherever data belongs. Reading the line tells how each hole is quoted. Data with any
special character then goes in through a shell variable, which a shell never reads as code: were the
quoting misjudged, the text could come out wrong, but could not run.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from hpcflow.util.errors import HpcflowError

HOLE = "\0"
MAX_NESTING = 40
Quoting = Literal["bare", "single", "double", "arithmetic", "document", "verbatim", "comment"]

_ESCAPE_OR_EXPANSION = r"\\[^\0]?|\$\(\(|\$\(|\$\w+|\$\{\w+\}|\$[#?*@!$-]?"
_BARE = re.compile(
    rf"[ \t]+|{_ESCAPE_OR_EXPANSION}|<<<|<<-?|\(\(|[\w./,:+@%=^\x80-\U0010ffff-]+|.", re.S | re.A
)
_QUOTED = re.compile(rf'{_ESCAPE_OR_EXPANSION}|[^"\\$`()\0]+|.', re.S | re.A)
_INERT = re.compile(r"[\w./,:+@%= -]*", re.A)
_NUMBER = re.compile(r"\s*[-+]?(?:\d+|0[xX][0-9a-fA-F]+)\s*", re.A)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.A)
_KEYWORDS = {"if", "then", "else", "elif", "while", "until", "do", "{", "!"}
_BEFORE_ASSIGNMENT = {*_KEYWORDS, "export", "local", "readonly"}
_BEFORE_BUILTIN = {*_KEYWORDS, "command", "builtin", "time"}
_SHELLS = {"sh", "bash", "dash", "ash", "ksh", "zsh"}
_INSTANCE_DIR = ("$INSTANCE_DIR", "${INSTANCE_DIR}")


class Datum(NamedTuple):
    text: str
    fields: Sequence[str]  # its words when unquoted. An empty first or last one is a break with no word

    @classmethod
    def whole(cls, text: str) -> Datum:
        return cls(text, (text,))


class Slot:
    __slots__ = ("datum", "original", "quoting")

    def __init__(self, datum: Datum, quoting: Quoting) -> None:
        self.datum = self.original = datum
        self.quoting = quoting


class Word:
    __slots__ = ("parts", "start")

    def __init__(self, start: int) -> None:
        self.start = start  # in the line's `pieces`
        self.parts: list[str | Slot] = []  # with the quotes removed

    @property
    def text(self) -> str:
        return "".join(part if isinstance(part, str) else HOLE for part in self.parts)


def quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


class _Variables:
    """The shell variables that carry a script's data."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._names: dict[str, str] = {}
        self.exported = False

    def assignments(self) -> str:
        return "".join(
            f"{'export ' * self.exported}{name}={quoted(text)}; " for text, name in self._names.items()
        )

    def fill(self, slot: Slot) -> str:
        """What stands in the script for a hole."""
        text = slot.datum.text
        if slot.quoting == "bare":
            return " ".join(
                field and (f"'{field}'" if _INERT.fullmatch(field) else f'"{self._holding(field)}"')
                for field in slot.datum.fields
            )
        if slot.quoting == "comment":
            return ""
        if slot.quoting == "arithmetic" and not _NUMBER.fullmatch(text):
            raise HpcflowError(f"a reference inside $(( )) must give a whole number, not {text[:80]!r}.")
        if slot.quoting in ("arithmetic", "verbatim") or (
            slot.quoting != "document" and _INERT.fullmatch(text)
        ):
            return text
        return f"'\"{self._holding(text)}\"'" if slot.quoting == "single" else self._holding(text)

    def _holding(self, text: str) -> str:
        return "${" + self._names.setdefault(text, f"{self._prefix}{len(self._names)}") + "}"


def _inner_script(command: list[Word]) -> list[Word]:
    """The words that a command gives to a shell's -c, to trap or to eval."""
    in_shell = comes_next = False
    for index, word in enumerate(command):
        text = word.text
        is_builtin = text in ("eval", "trap") and all(
            each.text in _BEFORE_BUILTIN or _ASSIGNMENT.match(each.text) for each in command[:index]
        )
        if is_builtin and text == "eval":
            return command[index + 1 :]
        if comes_next and not text.startswith("-"):
            return [word]
        comes_next = comes_next or is_builtin or (in_shell and bool(re.fullmatch(r"-[a-z]*c[a-z]*", text)))
        in_shell = in_shell or text.rpartition("/")[2] in _SHELLS
    return []


class Line:
    def __init__(
        self,
        text: str,
        data: Sequence[Datum],
        known: Mapping[str, str] | None = None,
        depth: int = 0,
        variables: _Variables | None = None,
    ) -> None:
        """`known` variables are expanded here, where they are in double quotes."""
        self._text, self._at, self._data = text, 0, iter(data)
        self._known, self._depth = known or {}, depth
        self._inner, self._variables = variables is not None, variables or _Variables("_hpcflow")
        self._documents: list[tuple[Word, bool]] = []  # here-documents that start after this line
        self._holes = 0
        self.pieces: list[str | Slot] = []
        self.commands: list[list[Word]] = []
        self.plain = True  # it is one command of plain words, and needs no shell
        self.fed: list[tuple[int, int]] = []  # spans of `pieces`: outermost command substitutions with data
        self._read_commands("")
        for command in self.commands if data else ():
            self._guard_inner_script(_inner_script(command))

    def argv(self) -> list[str]:
        """The words of a plain line."""
        words: list[str] = []
        for word in self.commands[0] if self.commands else ():
            current: str | None = None
            for part in word.parts:
                if isinstance(part, str) or part.quoting != "bare":
                    current = (current or "") + (part if isinstance(part, str) else part.datum.text)
                    continue
                for index, field in enumerate(part.datum.fields):
                    if index and current is not None:
                        words.append(current)
                        current = None
                    if field:
                        current = (current or "") + field
            if current is not None:
                words.append(current)
        return words

    def script(self) -> str:
        body = "".join(
            piece if isinstance(piece, str) else self._variables.fill(piece) for piece in self.pieces
        )
        return self._variables.assignments() + body

    def _guard_inner_script(self, words: list[Word]) -> None:
        """In `sh -c SCRIPT`, a second shell reads the data again."""
        slots = [part for word in words for part in word.parts if isinstance(part, Slot)]
        if not slots:
            return
        # The first inner script sets the variables for all those inside it.
        variables = self._variables if self._inner else _Variables("_hpcflow_inner")
        variables.exported = variables.exported or self._inner
        script = " ".join(word.text for word in words)
        inner = Line(script, [slot.datum for slot in slots], depth=self._deeper(), variables=variables)
        for slot, seen in zip(
            slots, (piece for piece in inner.pieces if isinstance(piece, Slot)), strict=True
        ):
            slot.datum = Datum.whole(variables.fill(seen))
        if not self._inner:
            words[0].parts.insert(0, first := Slot(Datum.whole(variables.assignments()), "bare"))
            self.pieces[words[0].start] = first

    def _deeper(self) -> int:
        if self._depth >= MAX_NESTING:
            raise HpcflowError(f"the arguments nest shell constructs more than {MAX_NESTING} deep.")
        return self._depth + 1

    def _next(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        self._at = match.end() if match else self._at
        return match[0] if match else ""

    def _hole(self, quoting: Quoting, word: Word) -> None:
        slot = Slot(next(self._data), quoting)
        self._holes += 1
        self.pieces.append(slot)
        word.parts.append(slot)

    def _literal(self, text: str, quoting: Quoting, word: Word) -> None:
        for index, piece in enumerate(text.split(HOLE)):
            if index:
                self._hole(quoting, word)
            self.pieces.append(piece)
            word.parts.append(piece)

    def _read_until(self, end: str, quoting: Quoting, word: Word) -> None:
        stop = self._text.find(end, self._at)
        if stop < 0:
            stop, self.plain = len(self._text), False
        self._literal(self._text[self._at : stop], quoting, word)
        self._at = stop

    def _read_commands(self, closer: str) -> None:
        command: list[Word] = []
        word: Word | None = None
        parentheses, document, redirected = 0, "", False
        self.commands.append(command)
        while token := self._next(_BARE):
            if token == closer and (closer == "`" or not parentheses):
                self.pieces.append(token)
                return
            if token[0] in " \t\n;&|<>()":
                word = None
                self.pieces.append(token)
                if token[0] in " \t":
                    continue
                self.plain = False
                document = token if token in ("<<", "<<-") else ""
                parentheses += (token == "(") - (token == ")")
                if token == "((":
                    self._read_quoted("arithmetic", Word(0))
                if token == "\n":
                    self._read_documents()
                redirected = token[0] in "<>"
                if not redirected:
                    self.commands.append(command := [])
            elif token == "\\\n":
                self.pieces.append(token)
            elif token == "#" and word is None:
                self.pieces.append(token)
                self._read_until("\n", "comment", Word(0))
            else:
                if word is None:
                    word = Word(len(self.pieces))
                    if not redirected:  # a redirection's file is no argument
                        command.append(word)
                    redirected = False
                    self.pieces.append("")  # room for an inner script's assignments
                    if document:
                        self._documents.append((word, document == "<<-"))
                        document = ""
                self._read_part(token, word, command)

    def _read_part(self, token: str, word: Word, command: list[Word]) -> None:
        if token == HOLE:
            self._hole("bare", word)
            # Split words would make the rest of an assignment's value the name of a command.
            if (
                isinstance(slot := word.parts[-1], Slot)
                and command[-1:] == [word]
                and all(
                    each.parts
                    and isinstance(first := each.parts[0], str)
                    and (_ASSIGNMENT.match(first) or (first in _BEFORE_ASSIGNMENT and each is not word))
                    for each in command
                )
            ):
                slot.datum = Datum.whole(slot.datum.text)
        elif token == "'":
            self.pieces.append(token)
            self._read_until("'", "single", word)
            self.pieces.append(self._next(_BARE))
        elif token == '"':
            self.pieces.append(token)
            word.parts.append("")
            self._read_quoted("double", word)
        elif token in _INSTANCE_DIR:
            self._read_expansion(f'"{token}"', word)
        elif token[0] in "$`":
            self._read_expansion(token, word)
        elif token[0] == "\\":
            self.pieces.append(token if token[1:] else "\\\\")
            word.parts.append(token[-1])
        else:
            self.plain = self.plain and token not in ("*", "?", "[", "{", "~")
            self.pieces.append(token)
            word.parts.append(token)

    def _read_quoted(self, quoting: Quoting, word: Word) -> None:
        """Read to the end of double quotes, of $(( )), or of the text."""
        parentheses = 2
        while token := self._next(_QUOTED):
            if token == HOLE:
                self._hole(quoting, word)
            elif token[0] == "$" and (name := token[1:].strip("{}")) in self._known and quoting == "double":
                self.pieces.append(token)
                word.parts.append(self._known[name])
            elif token[0] in "$`":
                self._read_expansion(token, word)
            else:
                self.pieces.append("\\\\" if token == "\\" else token)
                parentheses += (token == "(") - (token == ")")
                if token == '"' if quoting == "double" else quoting == "arithmetic" and not parentheses:
                    return
                escaped = len(token) == 2 and token[0] == "\\" and token[1] in '$`"\\\n'
                word.parts.append(token[1].strip("\n") if escaped else token)
        self.plain = False

    def _read_expansion(self, token: str, word: Word) -> None:
        if token == "$" and self._text.startswith(HOLE, self._at):
            self.pieces.append("\\$")
            word.parts.append("$")
            return
        start, holes, fed = len(self.pieces), self._holes, len(self.fed)
        self.plain = False
        self.pieces.append(token)
        word.parts.append("sh" if token.strip("${}") in ("SHELL", "BASH") else "_")  # what it expands to
        if token not in ("$((", "$(", "`"):
            return
        self._depth = self._deeper()
        if token == "$((":
            self._read_quoted("arithmetic", Word(0))
        else:
            self._read_commands(")" if token == "$(" else "`")
        self._depth -= 1
        if self._holes > holes:
            self.fed[fed:] = [(start, len(self.pieces))]

    def _read_documents(self) -> None:
        documents, self._documents = self._documents, []
        for word, strips_tabs in documents:
            end = re.compile(f"^{chr(9) + '*' if strips_tabs else ''}{re.escape(word.text)}$", re.MULTILINE)
            found = end.search(self._text, self._at)
            whole, stop = self._text, found.start() if found else len(self._text)
            start = len(self.pieces)
            if self.pieces[word.start + 1] == word.text:  # its delimiter has no quotes, so it is expanded
                self._text = whole[:stop]
                self._read_quoted("document", Word(0))
                self._text = whole
            else:
                self._literal(whole[self._at : stop], "verbatim", Word(0))
                body = "".join(p if isinstance(p, str) else p.datum.text for p in self.pieces[start:])
                if end.search(body):
                    raise HpcflowError(
                        f"a reference's text has the line {word.text}, which ends its here-document."
                    )
            self._at = found.end() if found else stop
            self.pieces.append(whole[stop : self._at])
