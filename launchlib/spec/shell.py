"""Splits bash text into words and operators, and runs none of it."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from launchlib.errors import SpecError

ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(\[[^\]]*\])?(\+?)=")

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_REDIRECT = re.compile(r"[0-9]*(<<<|<<-|<<|>>|<&|>&|<>|>\||[<>](?!\())|&>>?")
_OPERATOR = re.compile(r"&&|\|\||\|&|;;&|;;|;&|[;&|()\n]")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_BRACED_NAME = re.compile(r"\{[#!]?([A-Za-z_][A-Za-z0-9_]*)")
_ANSI_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*)'", re.DOTALL)
_CONTINUATIONS = re.compile(r"(?:\\\n)*")
_GLOB_OR_BRACES = re.compile(r"[*?]|\[.*\]|\{.*(?:,|\.\.).*\}", re.DOTALL)
_QUOTED = "\0"  # stands for a quoted piece in the shape of a word


class Token(NamedTuple):
    """A word, an operator, or a redirection together with its target."""

    kind: Literal["word", "operator", "redirect"]
    start: int
    end: int
    #: Without quotes. Expansions are left as they were written.
    text: str
    #: The unquoted characters, with a NUL for each quoted or expanded piece. Keywords are matched on this.
    shape: str = ""
    #: Whether the shell substitutes something: a variable, a command, a glob or braces.
    expands: bool = False

    @property
    def is_literal(self) -> bool:
        """Whether this is a word that the shell passes on exactly as ``text``."""
        tilde = self.shape.startswith("~") or (
            ASSIGNMENT.match(self.shape) and re.search("[=:]~", self.shape)
        )
        return self.kind == "word" and not self.expands and not tilde


class Scan(NamedTuple):
    tokens: list[Token]
    #: The variables that the text expands, at any depth.
    variables: frozenset[str]


def scan(text: str) -> Scan:
    scanner = _Scanner(text)
    try:
        return Scan(scanner.tokens(), frozenset(scanner.variables))
    except RecursionError:
        raise SpecError("the command is nested too deeply; move it into a script") from None


class _Scanner:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.variables: set[str] = set()
        self._expanded = False
        self._heredocs: list[tuple[Token, bool]] = []

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def _peek(self, length: int = 1) -> str:
        return self.text[self.at : self.at + length]

    def _unclosed(self, what: str, start: int) -> SpecError:
        return SpecError(
            f"the {what} at character {start + 1} of the command is never closed; "
            "close it, or pass the command as a list of words, which needs no quoting"
        )

    def tokens(self, opened_at: int | None = None) -> list[Token]:
        """Reads to the end of the text or, inside ``$(``, past the matching ``)``."""
        tokens: list[Token] = []
        parentheses: list[int] = []
        open_cases = 0  # the patterns of a case end in a ) that closes nothing
        while self._take(_BLANKS) and self.at < len(self.text):
            token = self._token()
            if token.kind == "word":
                if (
                    not tokens
                    or tokens[-1].kind == "operator"
                    or tokens[-1].shape in ("do", "then", "else", "{")
                ):
                    open_cases += (token.shape == "case") - (token.shape == "esac")
            elif token.text == "(":
                parentheses.append(token.start)
            elif token.text == ")" and parentheses:
                parentheses.pop()
            elif token.text == ")" and open_cases <= 0:
                if opened_at is None:
                    raise SpecError(f"the ) at character {token.end} of the command closes nothing; quote it")
                return tokens
            tokens.append(token)
        if parentheses or opened_at is not None:
            raise self._unclosed("(", parentheses[-1] if parentheses else opened_at or 0)
        return tokens

    def _token(self) -> Token:
        start = self.at
        if self._peek(2) == "((" and self._arithmetic():
            return Token("word", start, self.at, "((", "((", expands=True)
        if redirect := self._take(_REDIRECT):
            self._take(_BLANKS)
            target = self._word()
            if target.start == target.end:
                raise SpecError(f"the {redirect[0]} at character {start + 1} of the command needs a target")
            if redirect[1] in ("<<", "<<-"):
                self._heredocs.append((target, redirect[1] == "<<-"))
            return Token("redirect", start, self.at, redirect[0])
        if operator := self._take(_OPERATOR):
            if operator[0] == "\n":
                self._skip_heredocs()
            return Token("operator", start, operator.end(), operator[0])
        return self._word()

    def _word(self) -> Token:
        start = end = self.at
        text: list[str] = []
        shape: list[str] = []
        self._expanded = False
        while self._take(_CONTINUATIONS) and (char := self._peek()):
            here = self.at
            if self._peek(2) in ("<(", ">(") or (char == "(" and ASSIGNMENT.fullmatch("".join(shape))):
                self.at = self.text.index("(", here) + 1
                self.tokens(opened_at=self.at - 1)
                self._expanded = True
                text.append(self.text[here : self.at])
                shape.append(_QUOTED)
            elif char in " \t\n;&|()<>":
                break
            else:
                text.append(self._piece())
                shape.append(_QUOTED if char in "\\'\"$`" else char)
            end = self.at
        outline = "".join(shape)
        expands = self._expanded or _GLOB_OR_BRACES.search(outline) is not None
        return Token("word", start, end, "".join(text), outline, expands)

    def _piece(self) -> str:
        """One character, escape, quoted string or expansion outside double quotes."""
        start, char = self.at, self._peek()
        if char in "$`":
            return self._expansion(quoted=False)
        self.at += 1
        if char == "\\":
            escaped = self._peek()
            self.at += len(escaped)
            # Shells disagree about a backslash at the very end, so that one is left to the shell.
            self._expanded |= not escaped
            return escaped or char
        if char == "'":
            self.at = self.text.find("'", self.at) + 1
            if not self.at:
                raise self._unclosed("' quote", start)
            return self.text[start + 1 : self.at - 1]
        return self._double_quoted(start) if char == '"' else char

    def _double_quoted(self, start: int) -> str:
        pieces = []
        while self._take(_CONTINUATIONS) and (char := self._peek()):
            if char in "$`":
                pieces.append(self._expansion(quoted=True))
                continue
            self.at += 1
            if char == '"':
                return "".join(pieces)
            if char == "\\" and self._peek() in ("$", "`", '"', "\\"):
                char = self._peek()
                self.at += 1
            pieces.append(char)
        raise self._unclosed('" quote', start)

    def _expansion(self, *, quoted: bool) -> str:
        start = self.at
        self.at += 1
        if self.text[start] == "`":
            self._skip_until("`", start)
        else:
            self._take(_CONTINUATIONS)
            char = self._peek()
            if name := self._take(_NAME):
                self.variables.add(name[0])
            elif char == "(":
                if not (self._peek(2) == "((" and self._arithmetic()):
                    self.at += 1
                    self.tokens(opened_at=self.at - 1)
            elif char == "{":
                if name := self._take(_BRACED_NAME):
                    self.variables.add(name[1])
                self._skip_until("}", start)
            elif char == "'" and not quoted:
                if not self._take(_ANSI_QUOTED):
                    raise self._unclosed("' quote", start + 1)
            elif char and char in "0123456789@*#?$!-":
                self.at += 1
            elif not (char == "[" or (char == '"' and not quoted)):
                return "$"
        self._expanded = True
        return self.text[start : self.at]

    def _skip_until(self, closer: str, start: int) -> None:
        while (char := self._peek()) != closer:
            if not char:
                raise self._unclosed("`" if closer == "`" else "${", start)
            if closer == "`" and char in "'\"":
                self.at += 1  # quotes do not hide a backtick
            else:
                self._piece()
        self.at += 1

    def _arithmetic(self) -> bool:
        """Reads ``((...))``, where a bare name is a variable. False if it is two subshells instead."""
        depth = 0
        for end in range(self.at + 1, len(self.text)):
            depth += (self.text[end] == "(") - (self.text[end] == ")")
            if depth == 0:
                if not self.text.startswith("))", end):
                    break
                self.variables.update(_NAME.findall(self.text, self.at, end))
                self.at = end + 2
                return True
        return False

    def _skip_heredocs(self) -> None:
        for delimiter, strip_tabs in self._heredocs:
            while self.at < len(self.text):
                end = self.text.find("\n", self.at)
                line = self.text[self.at : end if end >= 0 else None]
                self.at = min(self.at + len(line) + 1, len(self.text))
                if (line.lstrip("\t") if strip_tabs else line) == delimiter.text:
                    break
                if _QUOTED not in delimiter.shape:
                    self.variables.update(re.findall(r"(?<!\\)\$\{?(\w+)", line))
        self._heredocs.clear()
