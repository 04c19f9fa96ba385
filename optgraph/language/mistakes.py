"""Errors in a rule, each with its file, its line and what to write instead."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from optgraph.base.errors import OptgraphError
from optgraph.language.symbolic import Symbol

_PACKAGE = Path(__file__).parents[1]
_WHAT_THERE_IS = """\
A rule sees each tensor as a symbol with no values, shape, axes or methods, which NumPy and \
torch cannot take. It has Python's operators, abs, and these functions of optgraph.custom:
  for each element: sqrt, exp, log, tanh, sigmoid, sign, maximum(a, b), minimum(a, b), \
clamp(x, low, high)
  in place of `if`: where(condition, a, b), with & | ~ for and, or, not
  of a whole tensor: total(x), mean(x), norm(x); and of all tensors: overall(scalar)
That symbol is flat. With matrix=True it is [rows, columns], and the rule also has x.T, x @ y, \
length(x, axis), identity_like(x), qr(x), eigh(x), sort_columns(x, keys), \
when(condition, function, otherwise), and `axis` in total, mean and norm. \
It can never index a tensor."""
# What to write in the place of each method or function of NumPy and torch.
_REMEDIES = {
    "sum": "write custom.total(x)",
    "mean average": "write custom.mean(x)",
    "norm vector_norm": "write custom.norm(x)",
    "max amax min amin argmax argmin": (
        "a tensor's maximum and minimum are not supported, since kernels reduce only by sums; "
        "custom.norm(x) bounds both"
    ),
    "var": "write custom.mean((x - custom.mean(x)) ** 2)",
    "std": "write custom.sqrt(custom.mean((x - custom.mean(x)) ** 2))",
    "dot vdot": "write custom.total(x * y)",
    "any": "write custom.total(x != 0) > 0",
    "all": "write custom.total(x == 0) == 0",
    "size numel shape": "for the number of elements, write custom.total(0 * param + 1)",
    "abs": "write abs(x)",
    "square": "write x * x",
    "pow": "write x ** y",
    "rsqrt": "write 1 / custom.sqrt(x)",
    "clip clamp": "write custom.clamp(x, low, high)",
    "where": "write custom.where(condition, x, y)",
    "zeros_like": "write 0",
    "ones_like": "write 1",
    "T mT t transpose": "write x.T, and give the rule matrix=True",
    "reshape view flatten ravel squeeze unsqueeze": "leave it out",
    "copy clone detach data item float double to contiguous": "leave it out",
}
_REMEDIES |= {name: f"write custom.{name}(x)" for name in ("sqrt", "exp", "log", "tanh", "sign")}
_REMEDY_OF = {name: remedy for names, remedy in _REMEDIES.items() for name in names.split()}


class _RuleError(OptgraphError, TypeError):
    """A mistake in a rule. It is a TypeError too, which Python and NumPy would have raised."""


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn a rule's misuse of a symbol into an error with its line and a remedy.

    Use it around the call of the rule. Errors that have nothing to do with symbols pass as they
    are.
    """
    try:
        yield
    except _RuleError:
        raise
    except Exception as error:
        # The first two are this function's and its caller's.
        frames = traceback.extract_tb(error.__traceback__)[2:]
        is_ours = any(Path(frame.filename).is_relative_to(_PACKAGE) for frame in frames)
        if not (is_ours or isinstance(error, TypeError) or Symbol.__name__ in str(error)):
            raise
        cause = str(error).partition("\n")[0]
        if isinstance(error, AttributeError) and isinstance(error.obj, Symbol):
            remedy = _REMEDY_OF.get((error.name or "").removesuffix("_"))
            cause = f"a symbol has no {error.name!r}" + (f"; {remedy}" if remedy else "")
        if isinstance(error, TypeError) and cause.startswith(
            ("maximum() missing", "minimum() missing")
        ):
            cause = f"it takes two values; {_REMEDY_OF['max']}"
        if cause.startswith("cannot unpack") and Symbol.__name__ in cause:
            cause = "a symbol is one value, and cannot be unpacked; custom.qr gives only Q"
        raise _RuleError(f"{located(frames, cause)}\n{_WHAT_THERE_IS}") from error


def located(frames: Iterable[traceback.FrameSummary], problem: str) -> str:
    """A problem with the file, the number and the text of the user's innermost line in a stack."""
    own = [frame for frame in frames if not _is_library_file(frame.filename)]
    if not own:
        return f"the rule: {problem}"
    line = f"\n  {own[-1].line}" if own[-1].line else ""
    return f"{own[-1].filename}:{own[-1].lineno}: {problem}{line}"


def about(function: Callable[..., object], problem: str) -> str:
    """A problem of a whole function, with the file and the line where it begins."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    place = f"{code.co_filename}:{code.co_firstlineno}: " if code else ""
    return f"{place}the rule {getattr(function, '__name__', function)}: {problem}"


def fail(function: Callable[..., object], problem: str) -> NoReturn:
    """Raise a problem of a rule's signature or of its result."""
    raise _RuleError(about(function, problem)) from None


def _is_library_file(filename: str) -> bool:
    path = Path(filename)
    return path.is_relative_to(_PACKAGE) or "site-packages" in path.parts
