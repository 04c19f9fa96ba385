"""Lets the pickles of earlier releases find their classes, which were in private modules."""

import sys

_OLD_MODULES = ("optgraph.torch._drop_in", "optgraph.torch._from_manifest")


def register_old_modules() -> None:
    """`pickle` imports `optgraph.torch` on its way to these, and so finds them registered."""
    sys.modules.update(dict.fromkeys(_OLD_MODULES, sys.modules["optgraph.torch"]))
