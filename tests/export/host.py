"""An exported library through ctypes, with the calls of a `TrainState`."""

import ctypes as c
import json
from pathlib import Path

import numpy as np

from optgraph import Rows
from optgraph.base import dtypes
from tests.support import run_command


class Report(c.Structure):
    _fields_ = [("applied", c.c_int), ("grad_norm", c.c_double), ("lr", c.c_double)]


class Buffer(c.Structure):
    _fields_ = [
        *[("name", c.c_char_p), ("dtype", c.c_char_p), ("rank", c.c_int64)],
        *[("shape", c.POINTER(c.c_int64)), ("data", c.c_void_p), ("bytes", c.c_size_t)],
    ]


class CRows(c.Structure):
    _fields_ = [("indices", c.c_void_p), ("values", c.c_void_p), ("count", c.c_int64)]


def address_of(grad):
    """The address of a dense gradient, or of an `optgraph_rows` that lives as long as `grad`."""
    if not isinstance(grad, Rows):
        return grad.ctypes.data
    struct = CRows(grad.indices.ctypes.data, grad.values.ctypes.data, len(grad.indices))
    return c.addressof(vars(grad).setdefault("struct", struct))


class Refused(Exception):
    pass


def export(manifest, folder, *options):
    Path(folder).mkdir(exist_ok=True)
    (path := Path(folder, "m.json")).write_text(json.dumps(manifest))
    return run_command("export", path, "-o", folder, *options)


def _argument(x):
    kinds = {int: c.c_int64, float: c.c_double, str: str.encode}
    if isinstance(x, np.ndarray):
        return c.c_void_p(x.ctypes.data)
    return kinds[type(x)](x) if type(x) in kinds else x


class Host:
    def __init__(self, folder, params, threads=0):
        self.library = library = c.CDLL(str(Path(folder, "liboptgraph.so").resolve()))
        library.optgraph_create.restype, library.optgraph_index.restype = c.c_void_p, c.c_int64
        library.optgraph_error.restype = c.c_char_p
        self.state, self.params = c.c_void_p(library.optgraph_create(threads)), params
        for name, x in params.items():
            self.call("bind", self.index(name), x, x.nbytes)

    def __del__(self):
        self.library.optgraph_destroy(self.state)

    def index(self, name):
        return self.library.optgraph_index(name.encode())

    def call(self, name, *arguments):
        if getattr(self.library, f"optgraph_{name}")(self.state, *map(_argument, arguments)):
            raise Refused(self.library.optgraph_error(self.state).decode())

    def pointers(self, grads):
        pointers = (c.c_void_p * len(self.params))()
        for name, grad in grads.items():
            pointers[self.index(name)] = address_of(grad)
        return pointers

    def accumulate(self, grads):
        self.call("accumulate", self.pointers(grads))

    def step(self, grads=None, stats=None, loss=None):
        stacked = {name: np.stack(x) for name, x in (stats or {}).items() if len(x)}
        for name, x in stacked.items():
            self.call("statistics", self.index(name), x, x.nbytes)
        self.call("step", None if grads is None else self.pointers(grads), c.byref(r := Report()))
        return bool(r.applied), *(None if np.isnan(x) else x for x in (r.grad_norm, r.lr))

    def buffers(self):
        """Live views."""
        found = {}
        while not self.library.optgraph_get_buffer(
            self.state, c.c_int64(len(found)), c.byref(x := Buffer())
        ):
            memory = (c.c_char * x.bytes).from_address(x.data)
            dtype = dtypes.NUMPY[dtypes.SAFETENSORS[x.dtype.decode()]]
            found[x.name.decode()] = np.frombuffer(memory, dtype).reshape(x.shape[: x.rank])
        return found
