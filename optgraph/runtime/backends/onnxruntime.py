"""Run `step.onnx` in onnxruntime as the pure function that it is, and copy its outputs back."""

import ctypes
import functools
import os
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format import contract
from optgraph.format.contract import Role, role_of
from optgraph.format.spec import Spec
from optgraph.runtime.backends.backend import Batch, as_kernels_see

_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def _keep_sessions() -> None:
    """Closing one in a forked child would wait for threads that only the parent has."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


os.register_at_fork(after_in_child=_keep_sessions)


@functools.lru_cache(maxsize=4)
def open_session(graph: bytes, threads: int) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise OptgraphError(
            "the onnxruntime back end needs onnxruntime: pip install onnxruntime"
        ) from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it warns of every input that has a default
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    _sessions.add(session)
    return session


def run_session(session: Any, feeds: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
    """Fill row-major `outputs`. By address, since `run` takes no bfloat16 arrays."""
    import onnx

    binding = session.io_binding()
    dense = {name: np.asarray(array, order="C") for name, array in feeds.items()}
    for bind, arrays in ((binding.bind_input, dense), (binding.bind_output, outputs)):
        for name, array in arrays.items():
            element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            bind(name, "cpu", 0, element, list(array.shape), array.ctypes.data)
    session.run_with_iobinding(binding)


class OnnxruntimeBackend:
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
        widen = bool(batch.widened.any())
        reports = contract.reports(self._spec)
        feeds = {name: array for name, array in self._arrays.items() if name not in reports}
        given = batch.gradients(self._spec, self._arrays)
        for parameter in self._spec.parameters:
            if parameter.grad_dtype:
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
    def _wide_session(self) -> Any:
        """For 16-bit gradients that were summed in float32. The graph's first act is to widen."""
        import onnx

        model = onnx.ModelProto.FromString(self._graph)
        for value in model.graph.input:
            tensor = value.type.tensor_type
            if role_of(value.name) is Role.GRAD and tensor.elem_type != onnx.TensorProto.DOUBLE:
                tensor.elem_type = onnx.TensorProto.FLOAT
        return open_session(model.SerializeToString(), self._threads)
