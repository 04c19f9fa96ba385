"""`Program`: a compiled step, with no state of its own."""

import functools
import importlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import onnx

from optgraph.api.build import build_cuda_image, build_cuda_source, build_kernels
from optgraph.api.tuning import Tuning
from optgraph.base.cores import available_cores
from optgraph.base.errors import OptgraphError
from optgraph.base.files import as_path
from optgraph.compiler.codegen.planner import make_plan
from optgraph.compiler.graph.merge import merge_step
from optgraph.format import values
from optgraph.format.artifact import Artifact, CudaKernels, Kernels, tvm_version
from optgraph.format.folder import write_folder
from optgraph.format.plan import Plan, Schedule
from optgraph.format.spec import Spec
from optgraph.reference.step import ReferenceBackend
from optgraph.runtime.arrays.cuda import CudaDevice
from optgraph.runtime.arrays.devices import CPU, Device, find_device
from optgraph.runtime.backends.backend import BackendFactory
from optgraph.runtime.backends.cpu import CpuBackend
from optgraph.runtime.backends.cuda import CudaBackend
from optgraph.runtime.backends.library import host_target
from optgraph.runtime.state.binding import bind_arrays
from optgraph.runtime.state.bound import BoundState
from optgraph.runtime.state.train_state import TrainState

BACKENDS = ("tvm", "onnxruntime", "reference")
_THREADS = values.Range(1, 4096, whole=True)


def thread_count(threads: int | None) -> int:
    try:
        return available_cores() if threads is None else int(_THREADS(threads))
    except ValueError as error:
        raise OptgraphError(f"threads: {error}") from None


class Program:
    """A step graph and its kernels. Made by `optgraph.compile` or `optgraph.load`."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact

    @property
    def model(self) -> onnx.ModelProto:
        """`step.onnx`, as a new copy each time."""
        return onnx.load_model_from_string(self._artifact.graph)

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
        backends = functools.partial(self._factory, backend, tuned_threads=threads is None)
        spec, count = self._artifact.spec, thread_count(threads)
        return TrainState(BoundState(spec, bind_arrays(spec, params), backends, count))

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the folder that `optgraph.load` opens. `force` overwrites files of others."""
        self._plan()
        write_folder(as_path(folder), self._artifact, force)

    def merge_into(
        self,
        model: onnx.ModelProto,
        prefix: str = "opt/",
        *,
        inputs: Mapping[str, str] | None = None,
    ) -> onnx.ModelProto:
        """Add the step to your own ONNX model, in place, and return that model.

        The step's inputs and outputs become the model's, under `prefix`. `inputs` connects an
        input of the step to a value of the model instead: `{"grad/w": "w_grad"}`.
        """
        return merge_step(self.model, model, prefix, inputs or {})

    def __repr__(self) -> str:
        spec = self._artifact.spec
        return f"<optgraph.Program: {len(spec.parameters)} tensors, optimizer {spec.optimizer}>"

    def _factory_for(self, spec: Spec, plan: Plan, device: Device) -> BackendFactory:
        """The same kernels, for other tensors of the same kinds."""
        kernels = self._kernels() if device is CPU else None
        artifact = replace(self._artifact, spec=spec, plan=plan, kernels=kernels)
        return Program(artifact)._factory("tvm", device)

    def _factory(
        self,
        backend: str,
        device: Device,
        trial: Schedule | None = None,
        tuned_threads: bool = True,
    ) -> BackendFactory:
        """The means to step on a device: by its tuned schedule, or by the one on trial."""
        spec = self._artifact.spec
        if isinstance(device, CudaDevice):
            if backend != "tvm":
                raise OptgraphError(
                    f"the {backend} back end runs on the CPU only, not on {device.name}"
                )
            target = host_target() if tvm_version() else None
            schedule = trial or self._tuning(device).load()
            return functools.partial(
                CudaBackend, spec, self._plan(), self._images, schedule, target, device
            )
        if backend == "reference":
            return functools.partial(ReferenceBackend, spec)
        if backend == "onnxruntime":
            module = importlib.import_module("optgraph.runtime.backends.onnxruntime")
            return functools.partial(module.OnnxruntimeBackend, spec, self._artifact.graph)
        kernels = build_kernels(self.model, self._plan(), trial) if trial else self._kernels()
        schedule = trial or self._tuning(device).load()
        schedule = schedule if tuned_threads else replace(schedule, threads=None)
        return functools.partial(CpuBackend, spec, self._plan(), kernels.sources, schedule)

    def _tuning(self, device: Device | str) -> Tuning:
        found = find_device(device) if isinstance(device, str) else device
        return Tuning(self._artifact.spec, self._plan(), found)

    def _plan(self) -> Plan:
        plan = self._artifact.plan or make_plan(self.model)
        self._artifact = replace(self._artifact, plan=plan)
        return plan

    def _kernels(self) -> Kernels:
        """Kernels that this machine can run."""
        plan, kernels = self._plan(), self._artifact.kernels
        if kernels is not None:
            from optgraph.compiler.codegen.cpu import host_cpu

            if host_cpu().runs(kernels.cpu):
                return kernels
        kernels = build_kernels(self.model, plan, self._tuning(CPU).load())
        self._artifact = replace(self._artifact, kernels=kernels)
        return kernels

    def _build_for_cuda(self, capabilities: list[int]) -> None:
        source = build_cuda_source(self.model, self._plan())
        names = [*(f"sm_{number}" for number in capabilities), f"compute_{min(capabilities)}"]
        images = {name: build_cuda_image(source, name) for name in names}
        self._artifact = replace(self._artifact, cuda=CudaKernels(source, images))

    def _images(self, capability: int) -> Iterator[bytes]:
        """Those that were compiled and may fit this GPU, then one compiled for it now."""
        cuda = self._artifact.cuda
        for name, image in sorted(cuda.images.items(), reverse=True) if cuda else ():
            kind, number = name.split("_")
            if int(number) <= capability and (
                kind == "compute" or int(number) // 10 == capability // 10
            ):
                yield image
        source = cuda.source if cuda else build_cuda_source(self.model, self._plan())
        yield build_cuda_image(source, f"sm_{capability}")
