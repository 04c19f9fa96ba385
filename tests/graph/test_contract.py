"""`step.onnx` as its documented contract, driven with no runtime of ours."""

import ast
import json
import os
import pickle
import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from optgraph.api.program import compiled_step
from optgraph.compiler.graph.kinds import kinds_of
from optgraph.compiler.graph.step import build_step
from optgraph.format import contract
from optgraph.format.contract import Role
from optgraph.verify.steps import compare_steps
from tests.needs import TRAINING_PYTHON
from tests.support import (
    LEAN,
    ROOT,
    assert_close,
    bound,
    compiled,
    contents,
    random_grads,
    random_params,
    run_python,
    spec_of,
)

FULL = {
    "parameters": {
        "a/b": [5, 7],
        '名前 "x"\n': [],
        "empty": [0, 3],
        "half": {"shape": [19], "dtype": "float16"},
        "double": {"shape": [9], "dtype": "float64"},
        "frozen": [2],
        "head": {"tied_to": "a/b"},
    },
    "optimizer": {"kind": "adamw", "lr": 0.1},
    "groups": [
        {"match": "frozen", "frozen": True},
        {"name": "vectors", "ndim": 1, "amsgrad": True, "cautious": True},
    ],
    "schedule": {"kind": "cosine", "warmup_steps": 1, "total_steps": 5},
    "clip": {"norm": 1},
    "ema": {"schedule": "power", "update_every": 2},
    "running_state": {"r": [4], "s": {"shape": [], "momentum": "cumulative"}},
}
MANIFESTS = [
    FULL,
    FULL | {"precision": LEAN},
    {"parameters": {"w": [9]}, "optimizer": {"kind": "sgd", "momentum": 0.9}, "clip": {"value": 1}},
    {
        "parameters": {"w": {"shape": [40], "dtype": "bfloat16"}},
        "optimizer": {"kind": "adam", "lr": 0.01},
        "clip": {"norm": 1, "scope": "tensor"},
        "schedule": {"kind": "linear", "total_steps": 9},
        "ema": {"schedule": "warm"},
    },
    {"parameters": {"w": [9]}, "ema": {"schedule": "debiased"}},
]


def names(values):
    return {value.name for value in values}


def test_inputs_exist_only_if_needed():
    graph = compiled({"parameters": {"w": [2]}, "optimizer": {"kind": "sgd"}}).model.graph
    optional = {"has_grad"} | {
        f"hyper/{k}" for k in ("lr", "weight_decay", "grad_scale", "lr_factor")
    }
    state = {"param/w", "count/steps", "count/applied"}
    assert names(graph.input) == state | optional | {"grad/w"}
    assert names(graph.input) & names(graph.initializer) == optional
    assert names(graph.output) == {f"next_{name}" for name in state} | {"applied", "lr"}


def test_metadata_and_one_fused_call_for_each_tensor():
    model = compiled(FULL).model
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    tensors = list(FULL["parameters"])[:5]
    assert metadata["ai.optgraph.contract"] == 1
    assert metadata["ai.optgraph.tensors"] == tensors
    assert metadata["ai.optgraph.groups"] == ["vectors", "default"]
    for name in tensors:
        (call,) = (node for node in model.graph.node if f"param/{name}" in node.input)
        assert call.domain == "ai.optgraph"
        assert {f"next_{slot}/{name}" for slot in ("param", "m", "v", "ema")} <= set(call.output)
    assert {node.domain for function in model.functions for node in function.node} == {""}
    sweeps = [function for function in model.functions if function.name.startswith("sweep")]
    assert not {"Pow", "Sin"} & {node.op_type for function in sweeps for node in function.node}


def test_tensors_that_differ_only_in_scalars_share_a_kernel():
    manifest = {
        "parameters": {"a{1..9}": [3], "b": [2, 2]},
        "optimizer": {"kind": "adamw"},
        "groups": [{"match": "b", "convention": "keras", "bias_correction": False}],
    }
    assert [
        kernel.kind for kernel in compiled_step(compiled(manifest)).plan().kernels.values()
    ] == [
        "scalars",
        "sweep",
    ]


def test_the_same_manifest_gives_the_same_bytes(tmp_path):
    code = """
        import json, sys, optgraph
        optgraph.compile(json.loads(sys.argv[1]), target="onnx").save(sys.argv[2])
    """
    environment = os.environ | {"PYTHONHASHSEED": "7", "OPTGRAPH_CACHE_DIR": str(tmp_path / "c")}
    run_python(code, json.dumps(FULL), tmp_path / "other", env=environment)
    compiled(FULL).save(tmp_path / "this")
    for name in ("step.onnx", "program.json"):
        assert (tmp_path / "this" / name).read_bytes() == (tmp_path / "other" / name).read_bytes()


def host_loop_case(manifest):
    """The first inputs, each step's inputs, and the state that should result."""
    program, state = bound(manifest, "reference")
    start = {name: x for name, x in contents(state).items() if not name.startswith("hyper/")}
    steps = []
    for step in range(4):
        grads = random_grads(program, step)
        running = spec_of(program).running[: step % 3]
        stats = {r.name: np.full((step, *r.shape), step, np.float32) for r in running}
        state.step(grads, stats={name: list(rows) for name, rows in stats.items()})
        steps.append(
            {f"grad/{n}": g for n, g in grads.items()} | {f"stat/{n}": s for n, s in stats.items()}
        )
    return program, start, steps, contents(state)


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_runs_in_onnx_reference(manifest):
    program, state, steps, expected = host_loop_case(manifest)
    onnx.checker.check_model(program.model, full_check=True)
    evaluator = ReferenceEvaluator(program.model)
    for given in steps:
        outputs = dict(zip(evaluator.output_names, evaluator.run(None, state | given), strict=True))
        state = {name: outputs[f"next_{name}"] for name in state}
    for name, array in state.items():
        assert_close(array, expected[name], name)


@pytest.mark.parametrize("manifest", MANIFESTS)
@pytest.mark.needs("onnxruntime-training")
def test_runs_in_onnxruntime_1_19(manifest, tmp_path):
    """That version takes no bfloat16 array, so those cross the graph's edge as float32."""
    program, state, steps, expected = host_loop_case(manifest)
    model = program.model
    for values, is_input in ((model.graph.input, True), (model.graph.output, False)):
        for value in values:
            if value.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16:
                value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
                inner, value.name = value.name, f"{value.name}:wide"
                ends = ([value.name], [inner]) if is_input else ([inner], [value.name])
                cast = onnx.helper.make_node("Cast", *ends, to=16 if is_input else 1)
                model.graph.node.insert(0 if is_input else len(model.graph.node), cast)

    def widened(arrays):
        narrow = {name for name, x in arrays.items() if x.dtype.name == "bfloat16"}
        kept = {name: x for name, x in arrays.items() if name not in narrow}
        return kept | {f"{name}:wide": arrays[name].astype("f") for name in narrow}

    case = model.SerializeToString(), widened(state), list(map(widened, steps))
    (path := tmp_path / "case").write_bytes(pickle.dumps(case))
    code = """
        import pathlib, pickle, sys, onnxruntime
        assert onnxruntime.__version__ == "1.19.2"
        path = pathlib.Path(sys.argv[1])
        model, state, steps = pickle.loads(path.read_bytes())
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        for given in steps:
            state = dict(zip(state, session.run([f"next_{n}" for n in state], state | given)))
        path.write_bytes(pickle.dumps(state))
    """
    run_python(code, path, python=TRAINING_PYTHON)
    for name, array in pickle.loads(path.read_bytes()).items():
        wanted = expected[name.removesuffix(":wide")]
        assert_close(array, wanted, name, wanted.dtype.name)


def test_a_gradient_marked_absent_is_never_used():
    program = compiled(
        {
            "parameters": {"a": [2], "b": [2]},
            "optimizer": {"kind": "sgd", "lr": 1},
            "clip": {"norm": 9},
        }
    )
    params = random_params(program)
    feeds = {f"param/{name}": value for name, value in params.items()} | {
        "grad/a": np.full(2, np.nan, "f"),
        "grad/b": np.array([3, 4], "f"),
        "has_grad": np.array([False, True]),
        "count/steps": np.zeros(2, np.int64),
        "count/applied": np.array(0),
        "count/skipped": np.array(0),
    }
    wanted = ["next_param/a", "next_count/steps", "grad_norm"]
    a, steps, norm = ReferenceEvaluator(program.model).run(wanted, feeds)
    assert (a == params["a"]).all() and steps.tolist() == [0, 1] and norm == 5


@pytest.mark.parametrize("owner", ["w", "a/b.c", "grad/w", ""])
def test_a_name_gives_back_its_role_its_slot_and_its_owner(owner):
    names = {role.of(owner): (role, role.value) for role in Role if role is not Role.SLOT}
    names[contract.tensor_name("m", owner)] = (Role.SLOT, "m")
    names[contract.tensor_name(contract.CUSTOM_SLOT + "trace", owner)] = (Role.SLOT, "trace")
    for name, (role, slot) in names.items():
        assert type(name) is str
        assert (contract.role_of(name), contract.split_name(name)) == (role, (slot, owner))
        assert contract.split_name(contract.with_owner(name, "x")) == (slot, "x")


@pytest.mark.parametrize("name", ["has_grad", "applied", "param", "next_param/w", "other/w"])
def test_other_names_have_no_role(name):
    assert contract.role_of(name) is None


def spelt_prefixes(source):
    """Strings that begin as the graph's names do. A message has a space, and a name none."""
    prefix = re.compile(
        r"(next_)?(param|running|slot|grad|stat|count|hyper|master|m|v|vmax|ema)/\S*"
    )
    texts = (x.value for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Constant))
    return [text for text in texts if isinstance(text, str) and prefix.fullmatch(text)]


def test_only_the_contract_spells_a_prefix():
    assert len(spelt_prefixes('x.startswith("grad/"), f"hyper/{key}", "count/ema is 0"')) == 2
    paths = set((ROOT / "optgraph").rglob("*.py")) - {ROOT / "optgraph/format/contract.py"}
    assert not {path: found for path in paths if (found := spelt_prefixes(path.read_text()))}


def test_tensors_of_one_kind_share_their_work_whatever_their_groups_and_order():
    manifest = {"optimizer": "prodigy", "clip": {"norm": 1}, "ema": {}}
    manifest["parameters"] = {
        f"t{n}": {"shape": [n + 1, 3], "dtype": ["float32", "bfloat16"][n % 3 > 0]}
        for n in range(9)
    }
    manifest["groups"] = [{"match": "t[147]", "kind": "nadam"}, {"match": "t[05]", "lr": 0.5}]
    program = compiled(manifest)
    spec = spec_of(program)
    assert sorted(map(len, kinds_of(spec).values())) == [3, 3, 3]
    plain = ir.to_proto(build_step(spec))
    assert [x.name for x in program.model.graph.input] == [x.name for x in plain.graph.input]
    assert compare_steps(plain, program).verdict == "proved"
