"""What users stored with an earlier release opens whole, and goes on as it did there."""

import shutil

import numpy as np
import pytest
import safetensors
import torch

import optgraph
from tests.support import ROOT
from tools import release_fixtures as runs

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("second-release")
    shutil.unpack_archive(FIXTURES / "second-release.zip", folder)
    return folder


def from_pickle(run, folder, weights):
    return torch.load(folder / "pickle.pt", weights_only=False)


def from_state_dict(run, folder, weights):
    model = runs.new_model(run)
    optimizer = runs.new_optimizer(run, model)
    model.load_state_dict(weights)
    optimizer.load_state_dict(torch.load(folder / "state_dict.pt"))
    return model, optimizer


def test_every_class_of_the_release_has_a_run():
    assert len({class_name for class_name, _, _ in runs.TORCH_RUNS.values()}) == 18


@pytest.mark.parametrize("resume", [from_state_dict, from_pickle])
@pytest.mark.parametrize("run", runs.TORCH_RUNS)
def test_a_pytorch_run_goes_on_with_the_same_bits(stored, run, resume):
    folder = stored / "torch" / run
    expected = torch.load(folder / "values.pt")
    model, optimizer = resume(run, folder, expected["saved"]["weights"])
    opened = runs.model_values(run, model, optimizer)
    torch.testing.assert_close(opened, expected["saved"], rtol=0, atol=0)

    runs.step_model(model, optimizer, runs.STEPS_AFTER)
    later = runs.model_values(run, model, optimizer)
    if run == "schedule-free-ema":
        # The release averaged the weights of train(), and today those of eval() are averaged.
        del later["averages"], expected["later"]["averages"]
    torch.testing.assert_close(later, expected["later"], rtol=0, atol=0)


def tensors_in(path):
    """The dtype, shape and bytes of each, but for the buffers that only a C library reads."""
    tensors = safetensors.deserialize(path.read_bytes())
    return {name: tensor for name, tensor in tensors if not name.startswith("library/")}


@pytest.mark.parametrize("run", runs.RECORD_RUNS)
def test_a_packed_record_goes_on_in_its_compiled_folder_with_the_same_bits(stored, run, tmp_path):
    folder, path = stored / "records" / run, tmp_path / "today.safetensors"
    state = optgraph.load(folder / "compiled").bind(runs.arrays(run, 0))
    state.load(folder / "saved.safetensors")
    state.save(path)
    assert tensors_in(path) == tensors_in(folder / "saved.safetensors")

    for step in runs.STEPS_AFTER:
        state.step(runs.arrays(run, step))
    state.save(path)
    assert tensors_in(path) == tensors_in(folder / "later.safetensors")


def test_an_ema_file_of_the_first_release_goes_on():
    ema = optgraph.EMA(0.5)
    ema.load(FIXTURES / "ema-first-release.safetensors")
    ema.update({"w": np.full(2, 6, np.float32)})
    assert ema.get_params()["w"].tolist() == [4, 4]


def test_a_running_state_file_of_the_first_release_keeps_its_pending_value():
    mean = optgraph.RunningState(np.zeros(2))
    mean.load(FIXTURES / "running-first-release.safetensors")
    assert mean.value().tolist() == [1, 1] and mean.valid().value().tolist() == [3, 3]
