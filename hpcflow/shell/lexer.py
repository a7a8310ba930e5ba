"""The shell lexer: splits a script into commands and words, and finds how each place in it is quoted.

It follows only what decides quoting, and accepts any text. Syntax errors are left for the shell to report.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from hpcflow.util.errors import HpcflowError

HOLE = "\0"  # stands where a value belongs. No real script can hold it
MAX_NESTING = 40
KEYWORDS = {"if", "then", "else", "elif", "while", "until", "do", "{", "!"}  # those that a command follows
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.A)
# "document" is the body of a here-document that is expanded, and "verbatim" of one that is not.
Quoting = Literal["bare", "single", "double", "arithmetic", "document", "verbatim", "comment"]

_ESCAPE_OR_EXPANSION = r"\\[^\0]?|\$\(\(|\$\(|\$\w+|\$\{\w+\}|\$[#?*@!$-]?"
_BARE_TOKEN = re.compile(
    rf"[ \t]+|{_ESCAPE_OR_EXPANSION}|<<<|<<-?|\(\(|[\w./,:+@%=^\x80-\U0010ffff-]+|.", re.S | re.A
)
_QUOTED_TOKEN = re.compile(rf'{_ESCAPE_OR_EXPANSION}|[^"\\$`()\0]+|.', re.S | re.A)
_WORD_QUOTES = r"""\\([^\0])|'([^']*)'|"([^"]*)\""""
_SYNTAX_AT_START = re.compile(
    r"(?:[.:!{]|\[\[|case|cd|command|eval|exec|exit|export|for|if|read|set|source|trap|ulimit|umask|unset"
    r"|until|while)$|\w+[=(]|[(#]|\$\("
)
_BEFORE_ASSIGNMENT = {*KEYWORDS, "export", "local", "readonly"}
_INSTANCE_DIR = ("$INSTANCE_DIR", "${INSTANCE_DIR}")


class Hole(Struct):
    """One HOLE of a script."""

    number: int  # counted from 0, in the order of the text
    quoting: Quoting
    in_assignment: bool = False  # it is unquoted, in the value of NAME=value


class Word(Struct, eq=False):
    """One word of a command."""

    start: int = 0  # the index of an empty item of `pieces`, just before the word
    parts: list[str | Hole] = []  # with the quotes removed

    @property
    def text(self) -> str:
        return "".join([part if isinstance(part, str) else HOLE for part in self.parts])


class HereDocument(Struct):
    delimiter: str
    last_line: re.Pattern[str]
    expands: bool  # its delimiter has no quotes
    body: str = ""


class Construct(Struct):
    """A part of a script with its own rules: quotes, a substitution, a comment or a here-document's body."""

    opener: str  # such as ", $( or #. For a here-document, <<
    start: int  # its range in `pieces`
    end: int
    document: HereDocument | None = None


def is_shell_word(word: str) -> bool:
    """Whether a command's first word is the shell's own (a builtin, an assignment), and no program's name."""
    return bool(_SYNTAX_AT_START.match(word))


def nested(depth: int) -> int:
    """The next depth of nesting. The limit keeps the lexer's recursion within Python's."""
    if depth >= MAX_NESTING:
        raise HpcflowError(f"the arguments nest shell constructs more than {MAX_NESTING} deep.")
    return depth + 1


class ShellScript:
    """A script for /bin/sh, lexed. It may stop at any point, and may hold HOLEs.

    `known` gives the values of variables, for the words that have them in double quotes. With `bash`,
    $'...' and ${...} are constructs too, and a backtick's command ends at the next backtick, quoted or not.
    """

    def __init__(
        self, text: str, known: Mapping[str, str] | None = None, depth: int = 0, bash: bool = False
    ) -> None:
        self._text, self._at = text, 0
        self._known, self._depth, self._bash = known or {}, depth, bash
        self._pending: list[HereDocument] = []  # their bodies start after the current line
        # The text again, but with $INSTANCE_DIR quoted, and no bare \ or $ that would act on a hole's value.
        self.pieces: list[str | Hole] = []
        self.holes: list[Hole] = []
        self.commands: list[list[Word]] = []  # those in substitutions too
        self.constructs: list[Construct] = []  # in the order of their ends
        self.unclosed: list[Construct] = []  # those that the text stops in, innermost first
        self.plain = True  # it is one command of plain words, and needs no shell
        self._read_commands("")

    def _next(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        if match is None:
            return ""
        self._at = match.end()
        return match[0]

    def _end(self, opener: str, start: int, closed: bool, document: HereDocument | None = None) -> None:
        """Record the construct that has just been read."""
        self.constructs.append(construct := Construct(opener, start, len(self.pieces), document))
        if closed:
            self.unclosed.clear()
        else:
            self.unclosed.append(construct)
            self.plain = False

    def _add_hole(self, quoting: Quoting, word: Word) -> Hole:
        hole = Hole(len(self.holes), quoting)
        self.holes.append(hole)
        self.pieces.append(hole)
        word.parts.append(hole)
        return hole

    def _find(self, closer: str, escapes: bool = False) -> int:
        """The position of the next `closer`, or of the text's end. With `escapes`, a backslash hides one."""
        if escapes:
            inside = re.compile(rf"(?:[^\\{closer}]|\\.?)*", re.S).match(self._text, self._at)
            assert inside
            return inside.end()
        position = self._text.find(closer, self._at)
        return len(self._text) if position < 0 else position

    def _read_literal(self, stop: int, quoting: Quoting, word: Word) -> None:
        """Read text in which nothing but a hole is special, up to the position `stop`."""
        for index, piece in enumerate(self._text[self._at : stop].split(HOLE)):
            if index:
                self._add_hole(quoting, word)
            self.pieces.append(piece)
            word.parts.append(piece)
        self._at = stop

    def _read_closer(self) -> bool:
        """Read the character that `_find` has found. False at the end of the text."""
        self.pieces.append(closer := self._next(_BARE_TOKEN))
        return bool(closer)

    def _read_commands(self, closer: str) -> bool:
        """Read commands up to `closer`, and return whether it came."""
        command: list[Word] = []
        word: Word | None = None
        parentheses, redirection = 0, ""
        pieces = self.pieces
        self.commands.append(command)
        while token := self._next(_BARE_TOKEN):
            if token == closer and (closer == "`" or not parentheses):
                pieces.append(token)
                return True
            if token[0] in " \t":
                word = None
                pieces.append(token)
            elif token[0] in "\n;&|<>()":
                word, self.plain = None, False
                pieces.append(token)
                parentheses += (token == "(") - (token == ")")
                if token == "((":
                    self._end(token, len(pieces) - 1, self._read_quoted("arithmetic", Word()))
                elif token == "\n":
                    self._read_documents()
                redirection = token if token[0] in "<>" else ""
                if not redirection:
                    self.commands.append(command := [])
            elif token == "\\\n":
                pieces.append(token)
            elif token == "#" and word is None and not self._may_be_in_pattern():
                start = len(pieces)
                pieces.append(token)
                self._read_literal(self._find("\n"), "comment", Word())
                self._end(token, start, self._at < len(self._text))
            else:
                if word is None:
                    word = Word(len(pieces))
                    pieces.append("")
                    if not redirection:  # a redirection's file is no argument
                        command.append(word)
                    elif redirection in ("<<", "<<-"):
                        self._pending.append(_here_document(redirection, self._text, self._at - len(token)))
                    redirection = ""
                self._read_word_part(token, word, command)
        return False

    def _may_be_in_pattern(self) -> bool:
        """Whether the # just read follows an operator. In bash's `=~ ^(#|$)` it starts no comment."""
        return self._bash and self._text.endswith(("(#", ")#", "|#", "&#", "<#", ">#"), 0, self._at)

    def _read_word_part(self, token: str, word: Word, command: list[Word]) -> None:
        """Read the part of an unquoted word that starts with `token`."""
        if token[0] not in "\0'\"$`\\":
            if token in "*?[{~":
                self.plain = False
            self.pieces.append(token)
            word.parts.append(token)
        elif token == HOLE:
            hole = self._add_hole("bare", word)
            hole.in_assignment = command[-1:] == [word] and _only_assigns(command)
        elif token == "'" or (token == "$" and self._bash and self._text.startswith("'", self._at)):
            start, opener = len(self.pieces), "'" if token == "'" else token + self._next(_BARE_TOKEN)
            self.pieces.append(opener)
            self._read_literal(self._find("'", escapes=opener == "$'"), "single", word)
            self._end(opener, start, self._read_closer())
        elif token == '"':
            self.pieces.append(token)
            word.parts.append("")
            self._end(token, len(self.pieces) - 1, self._read_quoted("double", word))
        elif token[0] == "\\":
            self.pieces.append(token if token[1:] else "\\\\")
            word.parts.append(token[-1])
        else:  # the instance's path is one word, even if it has blanks
            self._read_expansion(f'"{token}"' if token in _INSTANCE_DIR else token, word)

    def _read_quoted(self, quoting: Quoting, word: Word) -> bool:
        """Read within double quotes, arithmetic or a here-document, and return whether its end came."""
        parentheses = 2
        while token := self._next(_QUOTED_TOKEN):
            if token == HOLE:
                self._add_hole(quoting, word)
            elif token[0] == "$" and quoting == "double" and (name := token[1:].strip("{}")) in self._known:
                self.pieces.append(token)
                word.parts.append(self._known[name])
            elif token[0] in "$`":
                self._read_expansion(token, word)
            else:
                self.pieces.append("\\\\" if token == "\\" else token)
                parentheses += (token == "(") - (token == ")")
                if (quoting == "double" and token == '"') or (quoting == "arithmetic" and not parentheses):
                    return True
                escaped = len(token) == 2 and token[0] == "\\" and token[1] in '$`"\\\n'
                word.parts.append(token[1].strip("\n") if escaped else token)
        return False

    def _read_expansion(self, token: str, word: Word) -> None:
        """Read a variable or a substitution. In the word it becomes "sh" if it names a shell, or else "_"."""
        if token == "$" and self._text.startswith(HOLE, self._at):
            self.pieces.append("\\$")
            word.parts.append("$")
            return
        if token == "$" and self._bash and self._text.startswith("{", self._at):
            token += self._next(_BARE_TOKEN)
        start, self.plain = len(self.pieces), False
        self.pieces.append(token)
        word.parts.append("sh" if token.strip("${}") in ("SHELL", "BASH") else "_")
        if token in ("$((", "$(", "${", "`"):
            self._depth = nested(self._depth)
            self._end(token, start, self._read_substitution(token))
            self._depth -= 1

    def _read_substitution(self, opener: str) -> bool:
        """Read what follows `opener`, and return whether its end came."""
        if opener == "$((":
            return self._read_quoted("arithmetic", Word())
        if opener == "${":
            while (token := self._next(_BARE_TOKEN)) and token != "}":
                self._read_word_part(token, Word(), [])
            self.pieces.append(token)
            return bool(token)
        if opener == "`" and self._bash:
            whole, pending = self._text, self._pending
            self._text, self._pending = whole[: self._find("`", escapes=True)], []
            self._read_commands("")
            self._text, self._pending = whole, pending
            return self._read_closer()
        return self._read_commands(")" if opener == "$(" else "`")

    def _read_documents(self) -> None:
        """Read the bodies of the here-documents that the line before has opened."""
        documents, self._pending = self._pending, []
        for document in documents:
            whole, start = self._text, len(self.pieces)
            last_line = document.last_line.search(whole, self._at)
            stop = last_line.start() if last_line else len(whole)
            document.body = whole[self._at : stop]
            if document.expands:
                self._text = whole[:stop]
                self._read_quoted("document", Word())
                self._text = whole
            else:
                self._read_literal(stop, "verbatim", Word())
            self._end("<<", start, bool(last_line), document)
            self.pieces.append(last_line[0] if last_line else "")
            if not last_line:
                return
            self._at = last_line.end()


def _here_document(operator: str, text: str, at: int) -> HereDocument:
    """The here-document whose delimiter is written at the position `at`."""
    match = re.compile(rf"(?:{_WORD_QUOTES}|[^ \t\n;&|<>()])+").match(text, at)
    assert match
    written = match[0].replace("\\\n", "")
    delimiter = re.sub(_WORD_QUOTES, r"\1\2\3", written)
    indent = "\t*" if operator == "<<-" else ""
    last_line = re.compile(f"^{indent}{re.escape(delimiter)}$", re.MULTILINE)
    return HereDocument(delimiter, last_line, expands=delimiter == written and HOLE not in written)


def _only_assigns(command: list[Word]) -> bool:
    """Whether a command's words so far are all NAME=value, but for a leading keyword or `export`."""
    for word in command:
        first = word.parts[0] if word.parts else None
        if not isinstance(first, str):
            return False
        if not (ASSIGNMENT.match(first) or (first in _BEFORE_ASSIGNMENT and word is not command[-1])):
            return False
    return True
