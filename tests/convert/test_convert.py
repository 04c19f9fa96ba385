"""A run moves between PyTorch and optgraph, and in from burn, through the command."""

import gzip
import json
import struct
from pathlib import Path

import cbor2
import msgpack
import numpy as np
import pytest
import torch

from optgraph import OptgraphError, OptgraphWarning
from tests.support import assert_close, compiled, run_command

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

SHAPES = {"0.weight": [4, 3], "0.bias": [4], "1.weight": [4, 4], "1.bias": [4]}
GROUPS = [{"ndim": 1, "weight_decay": 0}]


def manifest(kind="adamw", groups=GROUPS, **settings):
    optimizer = {"kind": kind, "lr": 0.05, "weight_decay": 0.1, **settings}
    content = {"parameters": SHAPES, "optimizer": optimizer, "groups": groups}
    Path("m.json").write_text(json.dumps(content))
    return compiled(content)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 4))


def torch_optimizer(model, kind="adamw", named=True, **settings):
    entries = [(n, p) if named else p for n, p in model.named_parameters()]
    groups = [{"params": entries[1::2], "weight_decay": 0}, {"params": entries[::2]}]
    make = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[kind]
    return make(groups, lr=0.05, weight_decay=0.1, **settings)


def run(model, stepper, steps):
    for step in steps:
        model.zero_grad()
        x = torch.randn(5, 3, generator=torch.Generator().manual_seed(step))
        # The second layer has had no gradient when the run moves.
        (model if step >= 4 else model[0])(x).square().mean().backward()
        if isinstance(stepper, torch.optim.Optimizer):
            stepper.step()
        else:
            stepper.step({name: p.grad for name, p in model.named_parameters()})


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(("kind", "amsgrad"), [("adamw", False), ("adam", True)])
def test_a_run_moves_from_torch_and_back(kind, amsgrad, named):
    program, expected, model = manifest(kind, amsgrad=amsgrad), network(), network()
    run(expected, torch_optimizer(expected, kind, amsgrad=amsgrad), range(12))

    run(model, optimizer := torch_optimizer(model, kind, named, amsgrad=amsgrad), range(4))
    torch.save({"epoch": 1, "optimizer": optimizer.state_dict()}, "in.pt")
    output = run_command("convert", "in.pt", "--to", "optgraph", "--manifest", "m.json", "-o", "r")
    assert ("manifest's order" in output) != named
    (state := program.bind(dict(model.named_parameters()))).load("r")
    run(model, state, range(4, 8))

    state.save("r", params=False)
    run_command("convert", "r", "--to", "torch", "-o", "out.pt")
    optimizer = torch_optimizer(model, kind)
    optimizer.load_state_dict(torch.load("out.pt", weights_only=True))
    run(model, optimizer, range(8, 12))
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert_close(ours.detach(), theirs.detach())


def test_other_settings_in_torchs_file_are_pointed_out():
    program, model = manifest(), network()
    run(model, optimizer := torch_optimizer(model, eps=1e-3), range(5))
    torch.save(optimizer.state_dict(), "in.pt")
    run_command("convert", "in.pt", "--to", "optgraph", "-o", "r")
    with pytest.warns(OptgraphWarning, match="eps of the group 'default' was 0.001"):
        program.bind(dict(model.named_parameters())).load("r")


def test_a_rate_that_would_jump_is_pointed_out():
    program, model = manifest(), network()
    run(model, optimizer := torch_optimizer(model), range(5))
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.1)
    torch.save(optimizer.state_dict(), "in.pt")
    assert "0.05 to 0.005" in run_command("convert", "in.pt", "--to", "optgraph", "-o", "r")
    (state := program.bind(dict(model.named_parameters()))).metadata["kept"] = "yes"
    state.load("r")
    state.step(lr=1e-5)
    state.save("r")
    assert "rate 1e-05" in run_command("convert", "r", "--to", "torch", "-o", "out.pt")
    assert state.metadata["kept"] == "yes"


def test_a_file_for_part_of_the_model():
    model = network()
    model[0].requires_grad_(False)
    run(model, optimizer := torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1), [5])
    torch.save(optimizer.state_dict(), "in.pt")
    frozen = manifest(groups=[{"match": "0.*", "frozen": True}])
    run_command("convert", "in.pt", "--to", "optgraph", "--manifest", "m.json", "-o", "r")
    (state := frozen.bind(dict(model.named_parameters()))).load("r")
    assert_close(state.slots["1.bias"]["m"], optimizer.state[model[1].bias]["exp_avg"])
    with pytest.raises(OptgraphError, match="lacks 'm/0.weight'"):
        manifest().bind(dict(model.named_parameters())).load("r")


def test_the_manifest_checks_and_orders_an_export():
    manifest(groups=[]).bind(dict(network().named_parameters())).save("r")
    command = ["convert", "r", "--to", "torch", "--manifest", "m.json", "-o", "out.pt"]
    for shapes, status in (({"z": [1]}, 2), (dict(reversed(SHAPES.items())), 0)):
        Path("m.json").write_text(json.dumps({"parameters": shapes, "optimizer": "adam"}))
        run_command(*command, status=status)
    assert torch.load("out.pt")["param_groups"][0]["param_names"] == list(shapes)


def test_what_torch_cannot_continue_is_refused():
    manifest(convention="keras").bind(dict(network().named_parameters())).save("r")
    assert "eps_mode: raw" in run_command("convert", "r", "--to", "torch", "-o", "o", status=2)
    assert not Path("o").exists()


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (RunsCode(), "running its code"),
        ({"w": torch.zeros(1)}, "0 optimizer"),
        (torch.optim.SGD(network().parameters()).state_dict(), "not the state of Adam"),
        (torch.optim.SparseAdam(network().parameters()).state_dict(), "is SparseAdam's"),
        (torch.optim.Adam(network().parameters()).state_dict(), "--manifest"),
    ],
)
def test_unusable_torch_files(content, cause):
    torch.save(content, "in.pt")
    assert cause in run_command("convert", "in.pt", "--to", "optgraph", "-o", "r", status=2)
    assert [path.name for path in Path().iterdir()] == ["in.pt"]


# burn keeps a linear layer's weight as [in, out].
MOMENTS = {
    name: np.random.default_rng(number).random((2, *shape[::-1]), "f")
    for number, (name, shape) in enumerate(SHAPES.items())
}


def write_named_mpk(compress=False, version="0.16.0", rust_type="f32", dtype="float32"):
    def tensor(array):
        if version >= "0.14":
            return {"bytes": array.tobytes(), "shape": list(array.shape), "dtype": "F32"}
        flat = array.astype(dtype).ravel()
        numbers = flat.view(np.uint16) if flat.itemsize == 2 else flat
        return {"value": numbers.tolist(), "shape": list(array.shape)}

    def pack(item):
        record = {"metadata": {"float": rust_type, "version": version}, "item": item, "_b": None}
        return msgpack.packb(record, use_single_float=rust_type == "f32")

    optimizer, layers = {}, [{}, {}]
    for number, (name, (m, v)) in enumerate(MOMENTS.items()):
        momentum = {"time": 7, "moment_1": tensor(m), "moment_2": tensor(v), "max_moment_2": None}
        optimizer[f"id{number}"] = {"V1": {f"Rank{m.ndim}": {"momentum": momentum}}}
        layers[int(name[0])][name[2:]] = {"id": f"id{number}", "param": tensor(m)}
    Path("optim").write_bytes(gzip.compress(pack(optimizer)) if compress else pack(optimizer))
    Path("model").write_bytes(pack(layers))


def write_burnpack():
    header, body = {"tensors": {}, "metadata": {}, "scalars": {}}, b""
    for number, (name, moments) in enumerate(MOMENTS.items()):
        header["metadata"][str(number)] = name
        header["scalars"][f"{number}.momentum.time"] = {"UInt": 7}
        for field, array in zip(("moment_1", "moment_2"), moments, strict=True):
            body += bytes(-len(body) % 256)
            span = [len(body), len(body := body + array.tobytes())]
            entry = {"dtype": "F32", "shape": list(array.shape), "data_offsets": span}
            header["tensors"][f"{number}.momentum.{field}"] = entry
    encoded = cbor2.dumps(header)
    start = b"NRUB" + struct.pack("<HI", 1, len(encoded)) + encoded
    Path("optim").write_bytes(start + bytes(-len(start) % 256) + body)


@pytest.mark.parametrize("write", [write_named_mpk, lambda: write_named_mpk(True), write_burnpack])
def test_burns_files(write):
    write()
    program = manifest(convention="burn", amsgrad=True)
    command = ["convert", "optim", "--to", "optgraph", "--manifest", "m.json", "-o", "r"]
    if Path("model").exists():
        assert "--model" in run_command(*command, status=2)
        command += ["--model", "model"]
    assert "--transpose" in run_command(*command, status=2)
    run_command(*command, "--transpose", "*.weight")
    (state := program.bind(dict(network().named_parameters()))).load("r")
    assert state.step_count == 7
    for name, (m, v) in MOMENTS.items():
        for slot, expected in (("m", m), ("v", v), ("vmax", v)):
            np.testing.assert_array_equal(state.slots[name][slot], expected.T)

    data = Path("optim").read_bytes()
    for length in range(0, len(data), 37):
        Path("optim").write_bytes(data[:length])
        run_command(*command, "--transpose", "*.weight", "--force", status=2)


@pytest.mark.parametrize(
    ("rust_type", "dtype"),
    [
        ("f32", "float32"),
        ("f64", "float64"),
        ("half::binary16::f16", "float16"),
        ("half::bfloat::bf16", "bfloat16"),
    ],
)
def test_burns_records_before_0_14(rust_type, dtype):
    write_named_mpk(True, "0.13.2", rust_type, dtype)
    program = manifest(convention="burn")
    command = ["optim", "--model", "model", "--transpose", "*.weight", "--manifest", "m.json"]
    output = run_command("convert", *command, "--to", "optgraph", "-o", "r")
    assert ("float16" in output) == (dtype == "float16")
    (state := program.bind(dict(network().named_parameters()))).load("r")
    assert state.step_count == 7
    for name, moments in MOMENTS.items():
        for slot, expected in zip("mv", moments.astype(dtype).astype("f"), strict=True):
            np.testing.assert_array_equal(state.slots[name][slot], expected.T)


def test_an_unknown_layout_of_burn_names_its_version():
    Path("optim").write_bytes(msgpack.packb({"metadata": {"version": "0.6.0"}, "item": {"a": 1}}))
    assert "burn 0.6.0" in run_command("convert", "optim", "--to", "optgraph", "-o", "r", status=2)
