"""The two jobs of `optgraph verify`: compare two steps, or check one against its equations."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from optgraph.api.earlier_releases import with_described_rules
from optgraph.api.loading import compile, compile_spec
from optgraph.api.program import Program, compiled_step
from optgraph.api.step import CompiledStep
from optgraph.base.cores import available_cores
from optgraph.base.errors import OptgraphError
from optgraph.base.files import as_path, read_graph
from optgraph.compiler.graph.step import build_step
from optgraph.format.contract import Role
from optgraph.format.folder import GRAPH, read_folder
from optgraph.format.spec import Spec, Tensor
from optgraph.manifest.model_files import refuse_model_folder
from optgraph.runtime.arrays.devices import CPU
from optgraph.verify.comparison import Comparison
from optgraph.verify.equivalence import PROOF_SECONDS, compare
from optgraph.verify.graphs.interface import Interface, differences
from optgraph.verify.graphs.repetition import alike_tensors, repeats
from optgraph.verify.graphs.shrinking import (
    cut_table,
    proportional_shapes,
    seen_alike,
    shrink,
    small_shapes,
    with_small_pieces,
)
from optgraph.verify.progress import MANY_TENSORS, log_progress
from optgraph.verify.running.backends import (
    Check,
    LargestError,
    Measurement,
    backend_runner,
    measure,
    with_shapes,
)
from optgraph.verify.running.card import Card
from optgraph.verify.running.execution import Runner, graph_runner, onnxruntime_runner
from optgraph.verify.running.scenarios import TWO_STEPS, Scenario, periodic_scenarios

Step: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Program | onnx.ModelProto
_GRAPH_SUFFIXES = (".onnx", ".onnxtxt")
_PLAIN = "the plain graph"
_SMALL_PIECES = (
    "The tensors with split_rows were compiled again with smaller pieces, and ran with this step's "
    "own kernels; --full runs the real ones."
)
_TINY_MATRICES = "onnxruntime ran tiny matrices, since its decompositions are slow."
_OUTDATED = (
    "Another version of optgraph compiled this folder, so `load` does not use its step.onnx. "
    "Compile it again to check what `load` runs."
)


def compare_steps(a: Step, b: Step, seed: int = 0, seconds: float = PROOF_SECONDS) -> Comparison:
    """Whether two steps mean the same. `seconds` limits the search for a proof."""
    first = Interface(*_graph(a, "A"))
    model, label = _graph(b, "B")
    if len(first.tensors) >= MANY_TENSORS and model == first.model:
        return Comparison("proved")
    return compare(first, Interface(model, label), seed, seconds)


def _graph(step: Step, label: str) -> tuple[onnx.ModelProto, str]:
    """A step's graph, and what messages call it: its file's name, or else `label`."""
    if isinstance(step, onnx.ModelProto):
        return step, label
    step = getattr(step, "program", step)  # A PyTorch optimizer has one.
    if isinstance(step, Program):
        return step.model, label
    if isinstance(step, Mapping):
        return compile(step, target="onnx").model, label
    refuse_model_folder(path := as_path(step))
    path = path / GRAPH if path.is_dir() else path
    if path.suffix.lower() in _GRAPH_SUFFIXES:
        return read_graph(path), str(path)
    return compile(path, target="onnx").model, str(path)


def check_step(
    path: Path, full: bool = False, seed: int = 0, seconds: float = PROOF_SECONDS
) -> Check:
    """Check the graph and the kernels of a manifest or a compiled folder against the reference.

    With `full`, every tensor runs at its real size. `seconds` limits the search for a proof.
    """
    if path.suffix.lower() in _GRAPH_SUFFIXES:
        Interface(*_graph(path, "A"))  # A file that is no step graph gets its own error.
        raise OptgraphError(
            f"{path}: a graph alone has no equations to be checked against; "
            "give its folder or its manifest, or a second step to compare it with"
        )
    is_folder = path.is_dir()
    if is_folder:
        interface = Interface(*_graph(path, "A"))
        stored = read_folder(path, edited=True)
        program = Program(replace(stored, spec=with_described_rules(stored.spec)))
    else:
        program = compile(path, target="onnx")
        interface = Interface(program.model, GRAPH)
    checker = _Checker(program, is_folder, full, seed, seconds, Card())
    check = None
    if len(interface.tensors) >= MANY_TENSORS and not full:
        check = checker.check_by_sample(interface)
    if check is None:
        check = checker.check_all_tensors(interface)
    if is_folder and check.passed:
        read_folder(path)  # It raises after even a harmless edit, since `load` would.
    if compiled_step(program).artifact.is_outdated:
        check = replace(check, notes=(_OUTDATED, *check.notes))
    return check


@dataclass(frozen=True)
class _Checker:
    """Checks one program, with the options of `check_step`."""

    program: Program
    is_folder: bool
    full: bool
    seed: int
    seconds: float
    card: Card

    @property
    def step(self) -> CompiledStep:
        return compiled_step(self.program)

    def check_all_tensors(self, interface: Interface) -> Check:
        """Compare the graph with the one before the passes, and then run each back end."""
        log_progress(len(interface.tensors), "Building the plain graph")
        plain = Interface(self.plain_graph(), _PLAIN)
        if self.step.artifact.is_outdated:
            # Today's graph may mend an earlier version's, as it may a golden graph.
            passes = compare(interface, plain, self.seed, self.seconds)
        else:
            passes = compare(plain, interface, self.seed, self.seconds)
        if any(differences(plain, interface)):
            return Check(0, (), passes, ("Nothing was run: step.onnx does not fit its manifest.",))

        notes = self._complete_kernels()
        log_progress(len(interface.tensors), "Running the back ends")
        checker = self if self.full else self._with_small_pieces()
        if checker is self:
            return self.run_back_ends(plain.model, passes, notes)
        return checker.run_back_ends(checker.plain_graph(), passes, [*notes, _SMALL_PIECES])

    def check_by_sample(self, interface: Interface) -> Check | None:
        """Check a few tensors of each kind, and show that the graph treats the others alike.

        Returns None if that cannot be shown, or if the sample would hardly be smaller.
        """
        spec = self.step.spec
        count, classes = len(spec.parameters), alike_tensors(spec, interface)
        names = {name for members in classes for name in (members[0], members[-1])}
        if 2 * len(names) > count or not _declares_shapes_of(spec, interface):
            return None
        sample = compile_spec(
            replace(spec, parameters=tuple(p for p in spec.parameters if p.name in names))
        )
        sampled = Interface(sample.model, interface.label)
        log_progress(count, f"Comparing all {count:,} tensors with a sample of {len(names)}")
        if not repeats(interface, sampled, classes):
            return None

        log_progress(count, "Checking the sample")
        notes = self._complete_kernels()
        sample = _with_kernels_of(self.step, compiled_step(sample))
        check = replace(self, program=sample, is_folder=False).check_all_tensors(sampled)

        log_progress(count, f"Stepping all {count:,} tensors")
        checker = self._with_small_pieces()
        if checker is not self:
            interface = Interface(checker.program.model, interface.label)
        real = _real_shapes(checker.step.spec)
        shapes = {
            name: seen_alike(shape, tuple(min(n, 2) for n in shape), interface.matrices.get(name))
            for name, shape in real.items()
        }
        shapes |= {p.name: cut_table(p, 0) for p in spec.parameters if p.is_sparse}
        interface.reshape(real, shapes)
        errors = checker.run_kernels(interface, shapes, "all tensors", TWO_STEPS)
        note = (
            f"Checked {len(names)} of {count:,} tensors, a sample of each kind and group, and "
            "showed that the graph treats the others alike. All then took two steps at a few "
            "elements each; --full runs them all at their real sizes."
        )
        return replace(check, errors=(*check.errors, *errors), notes=(note, *notes, *check.notes))

    def plain_graph(self) -> onnx.ModelProto:
        plain: onnx.ModelProto = ir.to_proto(build_step(self.step.spec))
        return plain

    def _with_small_pieces(self) -> "_Checker":
        """A checker of the step with its split tensors made small, or this one if they are."""
        spec = with_small_pieces(self.step.spec)
        if spec.parameters == self.step.spec.parameters:
            return self
        program = _with_kernels_of(self.step, compiled_step(compile_spec(spec)))
        return replace(self, program=program)

    def _complete_kernels(self) -> list[str]:
        """Build the kernels that are missing. Returns a note if a folder's own were not usable."""
        stored = self.step.artifact.kernels
        if self.step.kernels() is not stored and self.is_folder:
            return ["The folder has no kernels for this CPU and version; they come from its graph."]
        return []

    def run_back_ends(self, plain: onnx.ModelProto, passes: Comparison, notes: list[str]) -> Check:
        """Step both graphs and every back end beside the reference, at small sizes by default."""
        spec = self.step.spec
        real = _real_shapes(spec)
        shapes = real if self.full else small_shapes(_tensors_by_kind(self.step))
        if shapes != real:
            count = sum(0 not in shape for shape in shapes.values())
            notes.append(
                f"Ran {count} of {len(real)} tensors, a sample of each kernel and group, at small "
                "sizes; --full runs the real ones."
            )
        small = with_shapes(spec, shapes)
        graph = shrink(self.program.model, real, shapes)
        runners = {
            "plain graph": graph_runner(shrink(plain, real, shapes), _PLAIN),
            GRAPH: graph_runner(graph, GRAPH),
            "tvm": self._cpu_runner(small),
        }
        routines, has_onnxruntime = self.step.plan().routines, _has_onnxruntime()
        if not has_onnxruntime:
            notes.append("onnxruntime is not installed, so it was not checked.")
        elif not routines:
            runners["onnxruntime"] = onnxruntime_runner(graph, available_cores())
        runners |= self.card.runners("cuda", self.step, small)
        notes += self.card.notes(self.step)

        interface = _reshaped(plain, real, shapes)
        measured = Measurement(small, interface, runners, self.seed)
        errors = measured.errors
        if unreached := [name for name in routines if name not in measured.routines["tvm"]]:
            notes.append(
                f"No step met the condition of {' and '.join(unreached)}, so the kernels were not "
                "checked on the steps that do."
            )
        if routines and has_onnxruntime:
            errors += self._with_small_pieces().run_onnxruntime_alone()
            notes.append(_TINY_MATRICES)
        errors += self.card.narrow_product_errors(self.step, small, interface, self.seed)
        if any(p.matrices and p.size and shapes[p.name] != p.shape for p in spec.parameters):
            # A matrix rule may depend on the ratio of rows to columns, which was not kept above.
            shapes = proportional_shapes(_tensors_by_kind(self.step))
            interface = _reshaped(plain, real, shapes)
            steps = (*TWO_STEPS, *periodic_scenarios(interface))
            errors += self.run_kernels(interface, shapes, "in proportion", steps)
        return Check(measured.steps, errors, passes, tuple(notes))

    def run_onnxruntime_alone(self) -> tuple[LargestError, ...]:
        """The errors of step.onnx in onnxruntime, with tiny matrices."""
        spec, model = self.step.spec, self.program.model
        real = _real_shapes(spec)
        shapes = small_shapes(_tensors_by_kind(self.step), are_matrices_tiny=True)
        runners = {"onnxruntime": onnxruntime_runner(shrink(model, real, shapes), 1)}
        interface = _reshaped(model, real, shapes)
        return measure(with_shapes(spec, shapes), interface, runners, self.seed)[1]

    def run_kernels(
        self,
        interface: Interface,
        shapes: Mapping[str, tuple[int, ...]],
        title: str,
        steps: Sequence[Scenario],
    ) -> tuple[LargestError, ...]:
        """The kernels' errors over these steps at these shapes, which `interface` must have."""
        small = with_shapes(self.step.spec, shapes)
        runners = {f"tvm, {title}": self._cpu_runner(small)}
        runners |= self.card.runners(f"cuda, {title}", self.step, small)
        return measure(small, interface, runners, self.seed, steps)[1]

    def _cpu_runner(self, resized: Spec) -> Runner:
        """A runner of the program's own kernels, which serve any shapes."""
        step = CompiledStep(replace(self.step.artifact, spec=resized))
        return backend_runner(resized, step.native_backend(CPU), available_cores())


def _has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def _reshaped(
    model: onnx.ModelProto,
    real: Mapping[str, tuple[int, ...]],
    shapes: Mapping[str, tuple[int, ...]],
) -> Interface:
    """The interface of a graph, with `shapes` in the place of `real`."""
    interface = Interface(model, _PLAIN)
    interface.reshape(real, shapes)
    return interface


def _real_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    return {tensor.name: tensor.shape for tensor in (*spec.parameters, *spec.running)}


def _declares_shapes_of(spec: Spec, interface: Interface) -> bool:
    """Whether the graph has each of the manifest's parameters, in the manifest's shape."""
    for parameter in spec.parameters:
        declared = interface.inputs.get(Role.PARAM.of(parameter.name))
        if declared is None or declared.shape != parameter.shape:
            return False
    return True


def _with_kernels_of(whole: CompiledStep, sample: CompiledStep) -> Program:
    """The sample's program, with the whole step's own machine code for each kernel that they share.

    They share all, unless the passes have merged or folded constants of just one of them.
    """
    libraries, own = whole.kernels().libraries, sample.kernels()
    by_digest = {
        kernel.digest: libraries[name]
        for name, kernel in whole.plan().kernels.items()
        if name in libraries
    }
    shared = {
        name: by_digest[kernel.digest]
        for name, kernel in sample.plan().kernels.items()
        if kernel.digest in by_digest
    }
    kernels = replace(own, libraries=own.libraries | shared)
    return Program(replace(sample.artifact, kernels=kernels))


def _tensors_by_kind(step: CompiledStep) -> list[list[Tensor]]:
    """The step's tensors, in lists that share a kernel and a group or a way of averaging."""
    plan = step.plan()
    tensors = (*step.spec.parameters, *step.spec.running)
    kernel_of = {
        tensor.name: call.kernel
        for tensor, place in zip(tensors, plan.tensor_kinds, strict=True)
        for call in (*plan.kinds[place].sweeps, *plan.kinds[place].staged)
    }
    kinds: dict[object, list[Tensor]] = {}
    for parameter in step.spec.parameters:
        kinds.setdefault((kernel_of.get(parameter.name), parameter.group), []).append(parameter)
    for running in step.spec.running:
        is_cumulative = running.momentum is None
        kinds.setdefault((kernel_of.get(running.name), is_cumulative), []).append(running)
    return list(kinds.values())
