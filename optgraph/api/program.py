"""`Program`: a compiled step, with no state of its own."""

import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from optgraph.api.step import CompiledStep
from optgraph.base.cores import available_cores
from optgraph.base.errors import OptgraphError
from optgraph.base.files import as_path
from optgraph.format import values
from optgraph.format.artifact import Artifact
from optgraph.format.folder import write_folder
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.devices import Device
from optgraph.runtime.backends.backend import BackendFactory
from optgraph.runtime.state.binding import bind_arrays
from optgraph.runtime.state.bound import BoundState
from optgraph.runtime.state.train_state import TrainState

if TYPE_CHECKING:
    import onnx

BACKENDS = ("tvm", "onnxruntime", "reference")
_THREADS = values.Range(1, 4096, whole=True)


def thread_count(threads: int | None) -> int:
    """The checked number of threads that a user asked for. None means all available cores."""
    try:
        return available_cores() if threads is None else int(_THREADS(threads))
    except ValueError as error:
        raise OptgraphError(f"threads: {error}") from None


class Program:
    """A step graph and its kernels. Made by `optgraph.compile` or `optgraph.load`."""

    def __init__(self, artifact: Artifact) -> None:
        self._step = CompiledStep(artifact)

    @property
    def model(self) -> "onnx.ModelProto":
        """`step.onnx`, as a new copy each time."""
        import onnx

        return onnx.load_model_from_string(self._step.graph)

    def bind(
        self, params: Mapping[str, Any], *, backend: str = "tvm", threads: int | None = None
    ) -> TrainState:
        """Make the state for these parameters. They are not copied: steps update them in place.

        The state lives on the device that they are on.

        Args:
            params: Arrays by name. Running states and frozen parameters may be left out, and
                so may all but one name of a tied tensor.
            backend: "tvm" for the kernels, "onnxruntime" for the graph as it is, or
                "reference" for float64 NumPy.
            threads: At most this many; by default all the cores that the process may use,
                or as many as `tune` found best.
        """
        try:
            backend = values.choice(backend, BACKENDS)
        except ValueError as error:
            raise OptgraphError(f"backend: {error}") from None
        backends = functools.partial(_backends, self._step, backend, threads is None)
        spec, count = self._step.spec, thread_count(threads)
        return TrainState(BoundState(spec, bind_arrays(spec, params), backends, count))

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the folder that `optgraph.load` opens.

        Args:
            folder: Where to write. It is made if it is missing, and your own files in it stay.
            force: Whether to overwrite files of the same names that optgraph did not make.
        """
        write_folder(as_path(folder), self._step.complete(), force)

    def merge_into(
        self,
        model: "onnx.ModelProto",
        prefix: str = "opt/",
        *,
        inputs: Mapping[str, str] | None = None,
    ) -> "onnx.ModelProto":
        """Add the step to your own ONNX model, in place, and return that model.

        Args:
            model: The model to add the step to.
            prefix: What the names of the step's inputs and outputs start with in the model.
            inputs: For an input of the step, a value of the model to connect it to instead, as in
                `{"grad/w": "w_grad"}`.
        """
        from optgraph.compiler.graph.merge import merge_step

        return merge_step(self.model, model, prefix, inputs or {})

    def __repr__(self) -> str:
        spec = self._step.spec
        return f"<optgraph.Program: {len(spec.parameters)} tensors, optimizer {spec.optimizer}>"


def _backends(
    step: CompiledStep, name: str, tuned_threads: bool, spec: Spec, device: Device
) -> BackendFactory:
    """A factory of the back end with this name. `spec` is the step's, perhaps with more tables."""
    step = step.with_tables(spec.sparse)
    if name == "tvm":
        return step.native_backend(device, tuned_threads=tuned_threads)
    return step.interpreted_backend(name, device)


def compiled_step(program: Program) -> CompiledStep:
    """A program's internals, for the rest of optgraph. A method would be visible to users."""
    return program._step  # noqa: SLF001
