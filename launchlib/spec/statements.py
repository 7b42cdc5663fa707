"""Groups shell tokens into simple commands, each with what surrounds it."""

from __future__ import annotations

from collections import deque

import attrs

from launchlib.spec.programs import DECLARATIONS
from launchlib.spec.shell import ASSIGNMENT, Token

_LOOPS = frozenset({"for", "select", "while", "until"})
_OPENERS = _LOOPS | {"if", "case", "{", "("}
_CLOSERS = frozenset({"done", "fi", "esac", "}", ")"})
_OTHER_KEYWORDS = frozenset({"then", "elif", "else", "do", "!", "time", "coproc", "function", "[["})
KEYWORDS = (_OPENERS | _CLOSERS | _OTHER_KEYWORDS) - {"(", ")"}


@attrs.define
class Statement:
    """``NAME=value ... word ...``, without its redirections. Either part may be empty."""

    start: int
    assignments: list[Token]
    words: list[Token]
    downstream: bool  # reads from a pipe
    repeated: bool  # in a loop or a function
    background: bool = False

    @property
    def argv(self) -> tuple[str, ...]:
        return tuple(word.text for word in self.words)


@attrs.define
class _Block:
    downstream: bool
    repeated: bool
    list_start: int  # the first statement that a & here would put in the background
    after_pipe: bool = False


def statements(tokens: list[Token]) -> list[Statement]:
    """The simple commands in order of appearance. Checking the grammar is left to the shell."""
    return _Parser(tokens).parse()


def lasting_assignments(statement: Statement) -> list[Token]:
    """Those that hold for the statements after it."""
    if not statement.words:
        return statement.assignments
    return statement.words[1:] if statement.argv[0] in DECLARATIONS else []


class _Parser:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = deque(token for token in tokens if token.kind != "redirect")
        self.found: list[Statement] = []
        self.blocks = [_Block(downstream=False, repeated=False, list_start=0)]
        self.function_follows = False

    def parse(self) -> list[Statement]:
        while self.tokens:
            if self.tokens[0].kind == "operator":
                self._operator(self.tokens.popleft().text)
            elif self.tokens[0].shape in KEYWORDS:
                self._keyword(self.tokens.popleft().shape)
            else:
                self._simple_command()
        return self.found

    def _next_is(self, *texts: str) -> bool:
        ahead = (self.tokens[index] for index in range(min(len(texts), len(self.tokens))))
        return tuple(token.shape if token.kind == "word" else token.text for token in ahead) == texts

    def _skip_until(self, *stops: str) -> None:
        while self.tokens and not any(self._next_is(stop) for stop in stops):
            self.tokens.popleft()

    def _skip(self, *texts: str) -> bool:
        if found := self._next_is(*texts):
            for _ in texts:
                self.tokens.popleft()
        return found

    def _operator(self, operator: str) -> None:
        block = self.blocks[-1]
        if operator in ("(", ")"):
            self._keyword(operator)
            return
        block.after_pipe = operator in ("|", "|&")
        if operator in ("|", "|&", "&&", "||"):
            while self._skip("\n"):
                pass
            return
        if operator == "&":
            for statement in self.found[block.list_start :]:
                statement.background = True
        elif operator in (";;", ";&", ";;&"):
            self._skip_case_pattern()
        block.list_start = len(self.found)

    def _keyword(self, keyword: str) -> None:
        block = self.blocks[-1]
        if keyword in _OPENERS:
            repeated = block.repeated or keyword in _LOOPS or self.function_follows
            self.blocks.append(_Block(block.downstream or block.after_pipe, repeated, len(self.found)))
            self.function_follows = False
        elif keyword in _CLOSERS and len(self.blocks) > 1:
            self.blocks.pop()

        if keyword in ("for", "select"):
            self._skip_until(";", "\n", "do")
        elif keyword == "case":
            self._skip_case_pattern()
        elif keyword == "[[":
            self._skip_until("]]")
            self._skip("]]")
        elif keyword == "time":
            self._skip("-p")
        elif keyword == "function" and self.tokens:
            self.tokens.popleft()
            self._skip("(", ")")
            self.function_follows = True

    def _skip_case_pattern(self) -> None:
        self._skip_until(")", "esac")
        self._skip(")")

    def _simple_command(self) -> None:
        block = self.blocks[-1]
        statement = Statement(
            self.tokens[0].start, [], [], block.downstream or block.after_pipe, block.repeated
        )
        while self.tokens and self.tokens[0].kind == "word":
            word = self.tokens.popleft()
            if not statement.words and ASSIGNMENT.match(word.shape):
                statement.assignments.append(word)
            else:
                statement.words.append(word)
        if self._skip("(", ")"):
            self.function_follows = True
            return
        if len(statement.words) > 1 and statement.argv[0] == "exec" and not statement.argv[1].startswith("-"):
            del statement.words[0]
        self.found.append(statement)
