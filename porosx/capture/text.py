"""The text of a traced value, which is not the real one's. That is harmless only in a message."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from porosx.capture.location import is_users
from porosx.capture.plain_types import PLAIN
from porosx.process import redirected

_PACKAGES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_SINKS = re.compile(
    r"(.*\.)?_*(p?print|warn(ing)?(_once)?|log|debug|info(_once)?|error|exception|critical|assert\w*"
    r"|(\w+_)?check(_with|_value|_index)?|record_function|range_push)|.*(std(out|err)|tqdm)\.write|.*nvtx\.range"
)


@contextlib.contextmanager
def specialising_on_text() -> Iterator[None]:
    """In this thread, a model that uses the text of a dynamic size gets the real one, as `int` would give."""

    def text(number: Any) -> str:
        return repr(PLAIN[type(number)](number) if is_used(sys._getframe(3)) else number.node)

    with contextlib.ExitStack() as stack:
        for kind in PLAIN:
            stack.enter_context(redirected(kind.__repr__, text))
        yield


def is_used(frame: FrameType | None) -> bool:
    """Whether the model's code has asked for the text that `frame` is making, and not just for a message."""
    while frame is not None and not frame.f_code.co_filename.startswith(_PACKAGES):
        if is_users(frame.f_code.co_filename):
            code = frame.f_code
            line, _, column, _ = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
            source = "".join(linecache.getlines(code.co_filename, frame.f_globals))
            fate = _fate(_enclosing(source, line or 0, column or 0))
            if fate != "returned" or frame.f_back is None or not is_users(frame.f_back.f_code.co_filename):
                return fate != "message"
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # The file has been edited since it was imported.
        return ast.Pass()


def _enclosing(source: str, line: int, column: int) -> list[ast.AST]:
    """The nodes around a position, outermost first."""

    def holds(node: Any) -> bool:
        if not hasattr(node, "end_lineno"):
            return any(map(holds, ast.iter_child_nodes(node)))
        return (node.lineno, node.col_offset) <= (line, column) < (node.end_lineno, node.end_col_offset)

    chain = [_parsed(source)]
    while (inner := next(filter(holds, ast.iter_child_nodes(chain[-1])), None)) is not None:
        chain.append(inner)
    return chain


def _fate(chain: list[ast.AST], followed: frozenset[str] = frozenset()) -> str:
    """Where the innermost node's value goes: `message`, `returned` or `used`."""
    for node, inner in reversed(list(itertools.pairwise([*chain, None]))):
        match node:
            case ast.Raise() | ast.Assert():
                return "used" if inner is getattr(node, "test", node) else "message"
            case ast.Expr(value=ast.Call(func=callee)) if _SINKS.fullmatch(ast.unparse(callee)):
                return "message"
            case ast.withitem(context_expr=ast.Call(func=callee)) if _SINKS.fullmatch(ast.unparse(callee)):
                return "message"
            case ast.Return():
                return "returned"
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name)):
                scope = next((one for one in reversed(chain) if isinstance(one, ast.FunctionDef)), None)
                uses = () if name in followed or scope is None else _uses([scope], name)
                is_message = scope and all(_fate(use, followed | {name}) == "message" for use in uses)
                return "message" if is_message else "used"
            case ast.stmt() | ast.Lambda():
                break
    return "used"


def _uses(chain: list[ast.AST], name: str) -> Iterator[list[ast.AST]]:
    match chain[-1]:
        case ast.Name(id=found, ctx=ast.Load()) if found == name:
            yield chain
        case ast.Global(names=names) | ast.Nonlocal(names=names) if name in names:
            yield chain
    for inner in ast.iter_child_nodes(chain[-1]):
        yield from _uses([*chain, inner], name)
