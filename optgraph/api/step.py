"""A compiled step as the rest of optgraph sees it: an artifact, completed as it is needed."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from optgraph.api import build
from optgraph.api.tuning import Tuning
from optgraph.base.errors import OptgraphError
from optgraph.format import summing
from optgraph.format.artifact import Artifact, CudaKernels, Kernels
from optgraph.format.plan import TOTAL, TOTAL_KERNEL, Kernel, Plan, Schedule
from optgraph.manifest.sparse import require_sparse_fits
from optgraph.runtime.arrays.cuda import CudaDevice
from optgraph.runtime.arrays.devices import CPU, Device
from optgraph.runtime.backends.backend import BackendFactory
from optgraph.runtime.backends.cpu import CpuBackend
from optgraph.runtime.backends.cuda import CudaBackend
from optgraph.runtime.backends.library import host_cpu
from optgraph.runtime.backends.row_major import with_copies


class CompiledStep:
    """Builds the plans and kernels that an artifact lacks when they are first asked for."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact, self.spec, self.graph = artifact, artifact.spec, artifact.graph

    def plan(self) -> Plan:
        plan = self.artifact.plan or build.build_plan(self.graph)
        self.artifact = replace(self.artifact, plan=plan)
        return plan

    def cuda_plan(self) -> Plan:
        """The plan for a GPU, which may leave 16-bit products to a library."""
        plan = self.artifact.cuda_plan
        if plan is None:
            narrow = [p.name for p in self.spec.parameters if p.narrow_products]
            plan = build.build_plan(self.graph, narrow) if narrow else self.plan()
            plan = replace(plan, kernels=plan.kernels | {TOTAL: TOTAL_KERNEL})
            self.artifact = replace(self.artifact, cuda_plan=plan)
        return plan

    def with_exact_products(self) -> "CompiledStep":
        """The same step, with no product in 16 bits."""
        if not self.spec.has_narrow_products:
            return self
        parameters = tuple(replace(p, narrow_products=False) for p in self.spec.parameters)
        spec = replace(self.spec, parameters=parameters)
        return CompiledStep(replace(self.artifact, spec=spec, cuda_plan=None, cuda=None))

    def with_tables(self, tables: frozenset[int]) -> "CompiledStep":
        """The same step, in which the parameters with these numbers take sparse gradients."""
        if tables == self.spec.sparse:
            return self
        spec = self.spec.with_sparse(tables)
        require_sparse_fits(spec)
        return CompiledStep(Artifact(spec, build.build_graph(spec)))

    def kernels(self) -> Kernels:
        """Kernels that this machine can run."""
        kernels = self.artifact.kernels
        if kernels is None or not host_cpu().runs(kernels.cpu):
            kernels = self._kernels_for(self.tuning(CPU).load())
            self.artifact = replace(self.artifact, kernels=kernels)
        return kernels

    def complete(self) -> Artifact:
        """The artifact with every kernel that a machine without TVM may need, for saving."""
        plan = self.plan()
        if kernels := self.artifact.kernels:
            library = functools.partial(self._library, kernels, self.tuning(CPU).load())
            more = {x.name: library(x) for x in summing.all_for(self.spec, plan)}
            return replace(self.artifact, kernels=Kernels(kernels.cpu, kernels.libraries | more))
        return self.artifact

    def build_for_cuda(self, capabilities: list[int]) -> None:
        """Add a cubin for each of these compute capabilities, and PTX for the lowest."""
        source = build.build_cuda_source(self.graph, self.cuda_plan())
        names = [*(f"sm_{number}" for number in capabilities), f"compute_{min(capabilities)}"]
        images = {name: build.build_cuda_image(source, name) for name in names}
        self.artifact = replace(self.artifact, cuda=CudaKernels(source, images))

    def cuda_images(self, capability: int) -> Iterator[bytes]:
        """The images that may run on a GPU, best first, and last one that is compiled now."""
        cuda = self.artifact.cuda
        if cuda:
            for name, image in sorted(cuda.images.items(), reverse=True):
                kind, number = name.split("_")
                # PTX runs on any later GPU, and a cubin only within its major version.
                is_compatible = kind == "compute" or int(number) // 10 == capability // 10
                if int(number) <= capability and is_compatible:
                    yield image
        source = cuda.source if cuda else build.build_cuda_source(self.graph, self.cuda_plan())
        yield build.build_cuda_image(source, f"sm_{capability}")

    def tuning(self, device: Device) -> Tuning:
        return Tuning(self.spec, self.plan(), device)

    def native_backend(
        self, device: Device, trial: Schedule | None = None, tuned_threads: bool = True
    ) -> BackendFactory:
        """A factory of back ends that run the kernels on a device.

        They use the tuned schedule, unless `trial` gives another. Without `tuned_threads`, that
        schedule's limit on the threads is ignored.
        """
        spec, plan, schedule = self.spec, self.plan(), trial or self.tuning(device).load()
        factory: BackendFactory
        if isinstance(device, CudaDevice):
            factory = functools.partial(
                CudaBackend, spec, self.cuda_plan(), self.cuda_images, schedule, device
            )
        else:
            kernels = self._kernels_for(trial) if trial else self.kernels()
            schedule = schedule if tuned_threads else replace(schedule, threads=None)
            library = functools.partial(self._library, kernels, schedule)
            factory = functools.partial(CpuBackend, spec, plan, library, schedule)
        return functools.partial(with_copies, spec, device, factory) if plan.pipelines else factory

    def interpreted_backend(self, name: str, device: Device) -> BackendFactory:
        """A factory of the back end "onnxruntime" or "reference", which is imported only now."""
        if device is not CPU:
            raise OptgraphError(f"the {name} back end runs on the CPU only, not on {device.name}")
        if name == "reference":
            from optgraph.reference.step import ReferenceBackend

            return functools.partial(ReferenceBackend, self.spec)
        from optgraph.runtime.backends.onnxruntime import OnnxruntimeBackend

        return functools.partial(OnnxruntimeBackend, self.spec, self.graph)

    def _library(self, kernels: Kernels, schedule: Schedule, kernel: Kernel) -> bytes:
        """A kernel's shared library: the one in `kernels`, or else one that is built now."""
        held = kernels.libraries.get(kernel.name)
        return held or build.build_library(self.graph, kernel, kernels.cpu, schedule)

    def _kernels_for(self, schedule: Schedule) -> Kernels:
        return build.build_kernels(self.graph, self.plan(), host_cpu(), schedule)
