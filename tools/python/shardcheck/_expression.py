"""Finds a Python expression for the implementation in a check's `reproduce` line."""

import ast
import inspect
import itertools
import linecache
from types import FrameType, FunctionType


def _find_argument_source(frame: FrameType) -> str | None:
    """Returns the source of the implementation in the call of a check that `frame` is executing."""
    if not hasattr(frame.f_code, "co_positions"):  # Python 3.10.
        return None
    position = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return None
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Call)
            and (node.end_lineno, node.end_col_offset) == (position[1], position[3])
            and ast.unparse(node.func).rpartition(".")[2] in ("check", "check_equivalent")
        ):
            keywords = [item.value for item in node.keywords if item.arg in ("impl", "equivalence")]
            return next(map(ast.unparse, [*keywords, *node.args]), None)
    return None


def format_expression(impl: object) -> str:
    """Returns an expression that evaluates to `impl` where the user called the running check."""
    if isinstance(impl, FunctionType) and impl.__name__.isidentifier() and not impl.__closure__:
        return impl.__name__
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    if frame:
        for name, value in (*frame.f_globals.items(), *frame.f_locals.items()):
            if value is impl and name.isidentifier():
                return name
        if source := _find_argument_source(frame):
            return source
    name = getattr(impl, "__name__", "")
    return name if name.isidentifier() else "impl"
