"""Run `step.onnx` in onnxruntime as the pure function that it is, and copy its outputs back."""

import ctypes
import functools
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.base.system import system
from optgraph.format import contract
from optgraph.format.contract import Role, role_of
from optgraph.format.spec import Spec
from optgraph.runtime.backends.backend import Batch, as_kernels_see

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_BFLOAT16 = dtypes.NUMPY["bfloat16"]
# The first release that is known to bind bfloat16. onnxruntime-training ended before it.
_BINDS_BFLOAT16 = (1, 21)

_sessions: "weakref.WeakSet[InferenceSession]" = weakref.WeakSet()


def _keep_sessions() -> None:
    """Keep a forked child from closing sessions, which would wait for the parent's threads."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


system.register_at_fork(after_in_child=_keep_sessions)


@functools.lru_cache(maxsize=4)
def open_session(graph: bytes, threads: int) -> "InferenceSession":
    """A quiet session on the CPU, whose threads sleep between runs."""
    try:
        import onnxruntime
    except ImportError:
        raise OptgraphError(
            "the onnxruntime back end needs onnxruntime: pip install onnxruntime"
        ) from None
    if not _binds_bfloat16():
        graph = _with_float32_ends(graph)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it warns of every input that has a default
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    _sessions.add(session)
    return session


@functools.cache
def _binds_bfloat16() -> bool:
    import onnxruntime

    return tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= _BINDS_BFLOAT16


def _with_float32_ends(graph: bytes) -> bytes:
    """The graph with each bfloat16 input and output as float32 and a cast, which loses nothing."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    model = onnx.ModelProto.FromString(graph)
    body = model.graph
    # For each such input or output, the name of its bfloat16 value inside the graph.
    inner: dict[str, str] = {}
    for value in (*body.input, *body.output):
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
            inner[value.name] = f"bfloat16:{value.name}"
    for default in (x for x in body.initializer if x.name in inner):
        wide = numpy_helper.to_array(default).astype(np.float32)
        default.CopyFrom(numpy_helper.from_array(wide, default.name))
    for node in body.node:
        for names in (node.input, node.output):
            names[:] = [inner.get(name, name) for name in names]
    inputs = [value.name for value in body.input if value.name in inner]
    outputs = [value.name for value in body.output if value.name in inner]
    nodes = [
        *(helper.make_node("Cast", [x], [inner[x]], to=TensorProto.BFLOAT16) for x in inputs),
        *body.node,
        *(helper.make_node("Cast", [inner[x]], [x], to=TensorProto.FLOAT) for x in outputs),
    ]
    del body.node[:], body.value_info[:]
    body.node.extend(nodes)
    return bytes(model.SerializeToString())


def run_session(
    session: "InferenceSession", feeds: Mapping[str, Array], outputs: Mapping[str, Array]
) -> None:
    """Run a session into row-major `outputs`, by address, since `run` takes no bfloat16 arrays."""
    import onnx

    def bindable(array: Array) -> Array:
        is_widened = array.dtype == _BFLOAT16 and not _binds_bfloat16()
        return np.asarray(array, np.float32 if is_widened else None, order="C")

    binding = session.io_binding()
    given = {name: bindable(array) for name, array in feeds.items()}
    results = {name: bindable(array) for name, array in outputs.items()}
    for bind, arrays in ((binding.bind_input, given), (binding.bind_output, results)):
        for name, array in arrays.items():
            # Every release takes NumPy's types, and only the later ones take ONNX's numbers.
            element = onnx.TensorProto.BFLOAT16 if array.dtype == _BFLOAT16 else array.dtype.type
            bind(name, "cpu", 0, element, list(array.shape), array.ctypes.data)
    session.run_with_iobinding(binding)
    for name, result in results.items():
        if result is not outputs[name]:
            outputs[name][...] = result


class OnnxruntimeBackend:
    """The back end that needs no kernels: it feeds the whole state to a session at each step."""

    is_one_call = False

    def __init__(self, spec: Spec, graph: bytes, arrays: Mapping[str, Array], threads: int) -> None:
        self._spec, self._graph, self._threads = spec, graph, threads
        self._arrays = as_kernels_see(spec, arrays)
        self._session = open_session(graph, threads)
        self._outputs = {
            output.name: np.empty_like(arrays[output.name.removeprefix(contract.NEXT)], order="C")
            for output in self._session.get_outputs()
        }

    def step(self, batch: Batch) -> None:
        rows = batch.rows(self._spec)
        # A table's rows come summed, and so in the wider type.
        widen = bool(batch.widened.any() or rows)
        reports = contract.reports(self._spec)
        feeds = {name: array for name, array in self._arrays.items() if name not in reports}
        given = batch.gradients(self._spec, self._arrays)
        for index, parameter in enumerate(self._spec.parameters):
            if index in rows:
                names = (role.of(parameter.name) for role in (Role.INDICES, Role.VALUES))
                feeds.update(zip(names, rows[index], strict=True))
            elif parameter.grad_dtype:
                name = Role.GRAD.of(parameter.name)
                dtype = (
                    dtypes.arithmetic_type(parameter.grad_dtype) if widen else parameter.grad_dtype
                )
                gradient = given[name] if name in given else np.zeros(parameter.shape, np.float32)
                feeds[name] = gradient.astype(dtypes.NUMPY[dtype], copy=False)
        session = self._wide_session if widen else self._session
        run_session(session, feeds | dict(batch.stats), self._outputs)
        for name, result in self._outputs.items():
            self._arrays[name.removeprefix(contract.NEXT)][...] = result

    @functools.cached_property
    def _wide_session(self) -> "InferenceSession":
        """A session that takes float32 sums of 16-bit gradients, which the graph widens anyway."""
        import onnx

        model = onnx.ModelProto.FromString(self._graph)
        for value in model.graph.input:
            tensor = value.type.tensor_type
            is_gradient = role_of(value.name) in (Role.GRAD, Role.VALUES)
            if is_gradient and tensor.elem_type != onnx.TensorProto.DOUBLE:
                tensor.elem_type = onnx.TensorProto.FLOAT
        return open_session(model.SerializeToString(), self._threads)
