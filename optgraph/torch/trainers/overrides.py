"""Replaces an attribute of one of a trainer's objects for a while. No class is ever changed."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def overridden(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives the object this attribute inside the block, and leaves it as it was afterwards."""
    was_its_own = name in vars(owner)
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_its_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)
