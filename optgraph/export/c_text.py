"""Python's values as the text of C literals, arrays and macros."""

from collections.abc import Iterable, Mapping
from string import ascii_letters, digits

# No quote, backslash, trigraph or end of a comment can be made of these.
_PLAIN = frozenset((ascii_letters + digits + " _.,:;/()[]+-'=<>#").encode())


def string(text: str | None) -> str:
    """A string literal that stays text whatever it holds, inside a comment too. None is NULL."""
    if text is None:
        return "NULL"
    return '"' + "".join(chr(x) if x in _PLAIN else f"\\{x:03o}" for x in text.encode()) + '"'


def braced(fields: Iterable[object]) -> str:
    """The initialiser of a struct or an array. Floats are in hexadecimal, which is exact."""
    return "{" + ", ".join(x.hex() if isinstance(x, float) else str(x) for x in fields) + "}"


def array(declaration: str, items: Iterable[object]) -> str:
    """The definition of a static array, such as `const int lengths[]`."""
    return f"static {declaration} = {{\n" + ",\n".join(map(str, items)) + "};"


def table(declaration: str, rows: Iterable[Iterable[object]]) -> str:
    """A constant array of structs, such as `Link links`. It ends in a row of zeros."""
    return array(f"const {declaration}[]", [*map(braced, rows), "{0}"])


def defines(values: Mapping[str, object]) -> str:
    return "\n".join(f"#define {name} {value}" for name, value in values.items())
