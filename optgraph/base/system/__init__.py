"""All that differs between Windows and the POSIX systems. Both modules have the same names."""

import sys

if sys.platform == "win32":
    from optgraph.base.system import windows as system
else:
    from optgraph.base.system import posix as system

__all__ = ["system"]
