"""Load LLVM IR into this process, through TVM's just-in-time compiler."""

import ctypes
import functools
import re
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

from optgraph.base.errors import OptgraphError
from optgraph.base.signals import import_tvm


@functools.lru_cache(maxsize=256)
def load_function(source: str, name: str) -> Any:
    """The function stays loaded while the returned object lives."""
    tvm = import_tvm()
    try:
        with tempfile.TemporaryDirectory(prefix="optgraph-") as folder:
            path = Path(folder) / "module.ll"
            path.write_text(source)
            module = tvm.runtime.load_module(str(path))
    except OSError as error:
        raise OptgraphError(f"cannot write a temporary file to load a kernel: {error}") from None
    return module.get_function(name)


def target_of(kernel_source: str) -> str:
    """The lines that name this machine, which our portable helpers borrow from a kernel."""
    return "".join(re.findall(r"^target .*\n", kernel_source, re.MULTILINE))


@functools.cache
def host_target() -> str:
    """The same where there is no CPU kernel."""
    tvm = import_tvm()
    empty = tvm.target.codegen.build_module(tvm.IRModule(), tvm.target.Target("llvm"))
    return target_of(empty.inspect_source("ll"))


@functools.cache
def load_helper(file_name: str, target: str) -> tuple[int, ...]:
    """The addresses of the functions in one of this package's `.ll` files."""
    source = target + resources.files(__package__).joinpath(file_name).read_text()
    entry_points = load_function(source, "entry_points")
    # Never unloaded, not even at exit: a sleeping worker would return into it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(entry_points))
    addresses = (ctypes.c_void_p * 8)()
    entry_points(ctypes.addressof(addresses))
    return tuple(address for address in addresses if address)
