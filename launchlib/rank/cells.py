"""What a session does in a rank's ``__main__``: run a cell, set variables, read one."""

from __future__ import annotations

import ast
import sys
from typing import Any, Callable

from .modules import remember_lines

_VALUE = "<value>"


def execute(source: str, name: str, render: Callable[[Any], Any] | None) -> Any:
    remember_lines(name, [f"{line}\n" for line in source.split("\n")])
    statements = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(statements, ast.Module)
    last = statements.body[-1] if statements.body else None
    if isinstance(last, ast.Expr):  # Run apart, it would be out of a debugger's reach.
        statements.body[-1] = ast.copy_location(ast.Assign([ast.Name(_VALUE, ast.Store())], last.value), last)
    exec(compile(ast.fix_missing_locations(statements), name, "exec", dont_inherit=True), _namespace())
    if not isinstance(last, ast.Expr):
        return None
    value = _namespace().pop(_VALUE)
    rest_of_line = source.encode().splitlines()[(last.end_lineno or 1) - 1][last.end_col_offset :]
    if value is None or rest_of_line.lstrip().startswith(b";"):
        return None
    return render(value) if render else value


def assign(**variables: Any) -> None:
    _namespace().update(variables)


def look_up(name: str) -> Any:
    if name not in _namespace():
        raise NameError(f"name {name!r} is not defined")
    return _namespace()[name]


def _namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])
