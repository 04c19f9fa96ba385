"""`optgraph verify`: from what users name to the graphs and back ends that `verify` compares."""

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from optgraph.api.loading import compile, compile_spec
from optgraph.api.program import Program, compiled_step
from optgraph.api.step import CompiledStep
from optgraph.base.cores import available_cores
from optgraph.base.errors import OptgraphError
from optgraph.base.files import as_path, read_graph
from optgraph.compiler.graph.step import build_step
from optgraph.format.contract import Role, owner_of
from optgraph.format.folder import GRAPH, read_folder
from optgraph.format.spec import Spec, Tensor
from optgraph.manifest.model_files import refuse_model_folder
from optgraph.runtime.arrays.devices import CPU
from optgraph.verify.comparison import Comparison
from optgraph.verify.equivalence import PROOF_SECONDS, compare
from optgraph.verify.graphs.interface import Interface, differences
from optgraph.verify.graphs.repetition import alike_tensors, repeats
from optgraph.verify.graphs.shrinking import proportional_shapes, shrink, small_shapes
from optgraph.verify.progress import MANY_TENSORS, tell
from optgraph.verify.running.backends import (
    Check,
    LargestError,
    backend_runner,
    measure,
    with_shapes,
)
from optgraph.verify.running.card import card_notes, card_runners, narrow_product_errors
from optgraph.verify.running.execution import Runner, graph_runner, onnxruntime_runner
from optgraph.verify.running.scenarios import TWO_STEPS

Step: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Program | onnx.ModelProto
_GRAPH_SUFFIXES = (".onnx", ".onnxtxt")
_PLAIN = "the plain graph"
_OUTDATED = (
    "Another version of optgraph compiled this folder, so `load` does not use its step.onnx. "
    "Compile it again to check what `load` runs."
)


def compare_steps(a: Step, b: Step, seed: int = 0, seconds: float = PROOF_SECONDS) -> Comparison:
    first, (model, label) = Interface(*_graph(a, "A")), _graph(b, "B")
    if len(first.tensors) >= MANY_TENSORS and model == first.model:
        return Comparison("proved")
    return compare(first, Interface(model, label), seed, seconds)


def _graph(step: Step, label: str) -> tuple[onnx.ModelProto, str]:
    """With what messages call it: its file, or else `label`."""
    if isinstance(step, onnx.ModelProto):
        return step, label
    step = getattr(step, "program", step)  # of a PyTorch optimizer
    if isinstance(step, Program):
        return step.model, label
    if isinstance(step, Mapping):
        return compile(step, target="onnx").model, label
    refuse_model_folder(path := as_path(step))
    path = path / GRAPH if path.is_dir() else path
    is_graph = path.suffix.lower() in _GRAPH_SUFFIXES
    return read_graph(path) if is_graph else compile(path, target="onnx").model, str(path)


def check_step(
    path: Path, full: bool = False, seed: int = 0, seconds: float = PROOF_SECONDS
) -> Check:
    if path.suffix.lower() in _GRAPH_SUFFIXES:
        Interface(*_graph(path, "A"))
        raise OptgraphError(
            f"{path}: a graph alone has no equations to be checked against; "
            "give its folder or its manifest, or a second step to compare it with"
        )
    is_folder = path.is_dir()
    if is_folder:
        interface = Interface(*_graph(path, "A"))
        program = Program(read_folder(path, edited=True))
    else:
        program = compile(path, target="onnx")
        interface = Interface(program.model, GRAPH)
    check = None
    if len(interface.tensors) >= MANY_TENSORS and not full:
        check = _check_by_kinds(program, interface, is_folder, seed, seconds)
    check = check or _check_whole(program, interface, is_folder, full, seed, seconds)
    if is_folder and check.passed:
        read_folder(path)  # a harmless edit still makes `load` refuse the folder
    if compiled_step(program).artifact.is_outdated:
        check = replace(check, notes=(_OUTDATED, *check.notes))
    return check


def _check_by_kinds(
    program: Program, interface: Interface, is_folder: bool, seed: int, seconds: float
) -> Check | None:
    """None unless the graph is shown to repeat the work of a sample for all its tensors."""
    spec = compiled_step(program).spec
    count, classes = len(spec.parameters), alike_tensors(spec, interface)
    names = {name for members in classes for name in (members[0], members[-1])}
    declared = (interface.inputs.get(Role.PARAM.of(p.name)) for p in spec.parameters)
    has_its_shapes = [x and x.shape for x in declared] == [p.shape for p in spec.parameters]
    if 2 * len(names) > count or not has_its_shapes:
        return None
    sample = compile_spec(
        replace(spec, parameters=tuple(p for p in spec.parameters if p.name in names))
    )
    sampled = Interface(sample.model, interface.label)
    tell(count, f"Comparing all {count:,} tensors with a sample of {len(names)}")
    if not repeats(interface, sampled, classes):
        return None

    tell(count, "Checking the sample")
    notes = _complete_kernels(program, is_folder)
    part = _with_kernels_of(compiled_step(program), compiled_step(sample))
    check = _check_whole(part, sampled, False, False, seed, seconds)

    tell(count, f"Stepping all {count:,} tensors")
    real = _real_shapes(spec)
    shapes = {name: tuple(min(n, 2) for n in shape) for name, shape in real.items()}
    interface.reshape(real, shapes)
    errors = _two_steps(program, interface, shapes, seed, "all tensors")
    note = (
        f"Checked {len(names)} of {count:,} tensors, a sample of each kind and group, and "
        "showed that the graph treats the others alike. All then took two steps at a few elements "
        "each; --full runs them all at their real sizes."
    )
    return replace(check, errors=(*check.errors, *errors), notes=(note, *notes, *check.notes))


def _real_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    return {tensor.name: tensor.shape for tensor in (*spec.parameters, *spec.running)}


def _kernel_runner(program: Program, small: Spec) -> Runner:
    """Kernels hold no shapes, so the very same ones serve."""
    step = CompiledStep(replace(compiled_step(program).artifact, spec=small))
    return backend_runner(small, step.native_backend(CPU), available_cores())


def _two_steps(
    program: Program,
    interface: Interface,
    shapes: Mapping[str, tuple[int, ...]],
    seed: int,
    title: str,
) -> tuple[LargestError, ...]:
    """The kernels alone, at further shapes, which `interface` must already have."""
    small = with_shapes(compiled_step(program).spec, shapes)
    runners = {f"tvm, {title}": _kernel_runner(program, small)}
    runners |= card_runners(f"cuda, {title}", compiled_step(program), small)
    return measure(small, interface, runners, seed, TWO_STEPS)[1]


def _with_kernels_of(whole: CompiledStep, part: CompiledStep) -> Program:
    """The two share every kernel but those that loop over the tensors' scalars."""
    held, own = whole.kernels().libraries, part.kernels()
    by_digest = {x.digest: held[name] for name, x in whole.plan().kernels.items() if name in held}
    shared = {
        n: by_digest[x.digest] for n, x in part.plan().kernels.items() if x.digest in by_digest
    }
    return Program(replace(part.artifact, kernels=replace(own, libraries=own.libraries | shared)))


def _complete_kernels(program: Program, is_folder: bool) -> list[str]:
    """Gives a note if the folder's own could not be used."""
    stored = compiled_step(program).artifact.kernels
    if compiled_step(program).kernels() is not stored and is_folder:
        return ["The folder has no kernels for this CPU and version; they come from its graph."]
    return []


def _check_whole(
    program: Program, interface: Interface, is_folder: bool, full: bool, seed: int, seconds: float
) -> Check:
    tell(len(interface.tensors), "Building the plain graph")
    plain = Interface(ir.to_proto(build_step(compiled_step(program).spec)), _PLAIN)
    # Today's graph may mend an earlier version's, as it may a golden graph.
    is_outdated = compiled_step(program).artifact.is_outdated
    first, second = (interface, plain) if is_outdated else (plain, interface)
    passes = compare(first, second, seed, seconds)
    if any(differences(plain, interface)):
        return Check(0, (), passes, ("Nothing was run: step.onnx does not fit its manifest.",))

    notes = _complete_kernels(program, is_folder)
    tell(len(interface.tensors), "Running the back ends")
    return _run_everything(program, plain.model, passes, notes, full, seed)


def _run_everything(
    program: Program,
    plain: onnx.ModelProto,
    passes: Comparison,
    notes: list[str],
    full: bool,
    seed: int,
) -> Check:
    spec = compiled_step(program).spec
    real = _real_shapes(spec)
    shapes = real if full else small_shapes(_kinds(program))
    if shapes != real:
        count = sum(0 not in shape for shape in shapes.values())
        notes.append(
            f"Ran {count} of {len(real)} tensors, a sample of each kernel and group, at small "
            "sizes; --full runs the real ones."
        )
    small = with_shapes(spec, shapes)
    graph, threads = shrink(program.model, real, shapes), available_cores()
    runners = {
        "plain graph": graph_runner(shrink(plain, real, shapes), _PLAIN),
        GRAPH: graph_runner(graph, GRAPH),
        "tvm": _kernel_runner(program, small),
    }
    if importlib.util.find_spec("onnxruntime"):
        runners["onnxruntime"] = onnxruntime_runner(graph, threads)
    else:
        notes.append("onnxruntime is not installed, so it was not checked.")
    runners |= card_runners("cuda", compiled_step(program), small)
    notes += card_notes(small)
    interface = Interface(plain, _PLAIN)
    interface.reshape(real, shapes)
    steps, errors = measure(small, interface, runners, seed)
    errors += narrow_product_errors(compiled_step(program), small, interface, seed)
    if any(p.matrices and p.size and shapes[p.name] != p.shape for p in spec.parameters):
        shapes, interface = proportional_shapes(_kinds(program)), Interface(plain, _PLAIN)
        interface.reshape(real, shapes)
        errors += _two_steps(program, interface, shapes, seed, "in proportion")
    return Check(steps, errors, passes, tuple(notes))


def _kinds(program: Program) -> list[list[Tensor]]:
    spec = compiled_step(program).spec
    plan = compiled_step(program).plan()
    kernel = {owner_of(call.tensors[0]): call.kernel for call in (*plan.sweeps, *plan.staged)}
    kinds: dict[object, list[Tensor]] = {}
    for p in spec.parameters:
        kinds.setdefault((kernel.get(p.name), p.group), []).append(p)
    for r in spec.running:
        kinds.setdefault((kernel.get(r.name), r.momentum is None), []).append(r)
    return list(kinds.values())
