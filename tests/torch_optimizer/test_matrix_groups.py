"""Which tensors a matrix rule gets: from a module by its types, and from a file by its names."""

import json

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import optgraph.torch
from optgraph import OptgraphError, OptgraphWarning, optimizers
from optgraph.torch import matrix_groups
from tests.support import run_command
from tests.torch_optimizer.architectures import LANGUAGE_MODELS, OTHERS

ARCHITECTURES = [
    pytest.param(x, id=name, marks=[pytest.mark.slow] * (name != "gpt2"))
    for name, x in (LANGUAGE_MODELS | OTHERS).items()
]


def hidden_names(model):
    groups = matrix_groups(model, lr=1e-3)
    names = [name for group in groups for name, _ in group["params"]]
    assert sorted(names) == sorted(name for name, _ in model.named_parameters())
    return {name for group in groups if "kind" not in group for name, _ in group["params"]}


def initial_groups(model, *options):
    """The tensors of each group of the manifest that `optgraph init` writes for the model."""
    save_file({name: p.detach() for name, p in model.named_parameters()}, "model.safetensors")
    run_command("init", "model.safetensors", "--force", *options)
    groups = json.loads(run_command("inspect", "manifest.yaml", "--json"))["groups"]
    return {group["name"]: set(group["tensors"]) for group in groups}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_module_and_its_file_give_the_hidden_layers_to_muon(architecture, in_scratch_folder):
    expected = architecture.hidden_names(model := architecture.model())
    assert hidden_names(model) == expected
    groups = initial_groups(model, "--optimizer", "muon")
    stacks = {name for name, p in model.named_parameters() if name in expected and p.ndim == 3}
    assert (groups["default"], groups.get("experts", set())) == (expected - stacks, stacks)
    stacked = [x for x in matrix_groups(model, lr=1e-3) if x.get("batch_axes") == 1]
    assert {name for group in stacked for name, _ in group["params"]} == stacks
    optimizer = optgraph.torch.Optimizer(model, "manifest.yaml")
    of_muon = [group["param_names"] for group in optimizer.param_groups if "momentum" in group]
    assert {name for names in of_muon for name in names} == expected
    assert {group["lr"] for group in optimizer.param_groups} == {1e-4}


class Misnamed(nn.Module):
    """Its names say the opposite of what its modules are, and its head comes first."""

    def __init__(self):
        super().__init__()
        self.hidden, self.linear = nn.Linear(4, 9), nn.Embedding(7, 4)
        self.position = nn.Parameter(torch.ones(5, 4))
        block = {"embedding": nn.Linear(4, 4), "mlp": nn.Embedding(3, 4)}
        block |= {"fc": nn.LayerNorm([4, 4]), "lm_head": nn.MultiheadAttention(4, 2)}
        block |= {"depthwise": nn.Conv1d(4, 4, 3, groups=4), "gate": nn.Linear(4, 1)}
        block["tied"] = nn.Linear(4, 7)
        block["tied"].weight = self.linear.weight
        self.heads = nn.ModuleList([nn.ModuleDict(block)])


def test_types_decide_and_names_do_not():
    layers = ["embedding.weight", "lm_head.in_proj_weight", "lm_head.out_proj.weight"]
    assert hidden_names(Misnamed()) == {f"heads.0.{name}" for name in layers}


def test_without_blocks_every_layer_is_hidden_but_the_heads(in_scratch_folder):
    layers = [nn.Conv2d(3, 4, 3), nn.Flatten(), *(nn.Linear(8, 8) for _ in range(9))]
    model = nn.Sequential(*layers, nn.Linear(8, 8))
    expected = {f"{place}.weight" for place in (0, *range(2, 11))}
    assert hidden_names(model) == expected == initial_groups(model, "--optimizer=SOAP")["default"]
    heads = {"actor": nn.Linear(8, 3), "critic": nn.Linear(8, 2)}
    assert hidden_names(nn.ModuleDict({"body": nn.Linear(4, 8), **heads})) == {"body.weight"}


def test_adapters_follow_the_layers_that_they_adapt():
    targets = ["q_proj", "embed_tokens", "lm_head"]
    model = peft.get_peft_model(
        LANGUAGE_MODELS["llama"].model(), peft.LoraConfig(r=2, target_modules=targets)
    )
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    assert len(trained) == 8
    assert hidden_names(model) & trained == {name for name in trained if "q_proj" in name}


def test_a_heads_adapters_are_not_hidden_in_a_model_without_blocks():
    model = nn.Sequential(nn.Linear(9, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0", "1", "2"]))
    assert hidden_names(model) == {
        f"base_model.model.{place}.{part}.weight"
        for place in (0, 1)
        for part in ("base_layer", "lora_A.default", "lora_B.default")
    }


@pytest.mark.slow
def test_the_copies_of_a_head_for_several_adapters_are_no_blocks():
    model = peft.get_peft_model(
        LANGUAGE_MODELS["bert"].model(), peft.LoraConfig(r=2, modules_to_save=["transform"])
    )
    model.add_adapter("second", peft.LoraConfig(r=2, modules_to_save=["transform"]))
    copies = {name for name, _ in model.named_parameters() if "modules_to_save.second" in name}
    hidden = hidden_names(model)
    assert copies and hidden and all(".encoder.layer." in name for name in hidden)


def test_the_groups_carry_adamws_settings():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
    groups = matrix_groups(model, lr=3e-4, weight_decay=0.2, betas=(0.8, 0.9))
    groups = optgraph.torch.Muon(groups, lr=0.02).param_groups
    assert [(x["param_names"], x["lr"], x["weight_decay"], x.get("betas")) for x in groups] == [
        (["1.weight"], 0.02, 0.1, None),
        (["0.weight", "2.weight"], 3e-4, 0.2, (0.8, 0.9)),
        (["1.bias", "2.bias"], 3e-4, 0, (0.8, 0.9)),
    ]


def test_what_cannot_be_split_is_reported(in_scratch_folder):
    with pytest.warns(OptgraphWarning, match="no hidden layer"):
        assert not hidden_names(nn.Linear(3, 4))
    with pytest.raises(OptgraphError, match="expected a torch.nn.Module"):
        matrix_groups([torch.ones(2, 2)], lr=1)
    with pytest.raises(OptgraphError, match="lazy module"):
        matrix_groups(nn.LazyLinear(3), lr=1)
    save_file({"weight": torch.ones(3, 4)}, "model.safetensors")
    for kind, problem in (("muon", "no hidden layer"), ("moon", "unknown optimizer 'moon'")):
        assert problem in run_command("init", "model.safetensors", "--optimizer", kind, status=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", optimizers.OPTIMIZERS)
def test_init_writes_a_manifest_for_every_kind(kind, in_scratch_folder):
    names = ["a[1].0.fc*.weight", "a[1].0.fc*.bias", "emb[x].weight", "embx.weight"]
    save_file({x: torch.ones((3, 4) if "weight" in x else 3) for x in names}, "model.safetensors")
    run_command("init", "model.safetensors", "--optimizer", kind, "--shapes")
    groups = json.loads(run_command("inspect", "manifest.yaml", "--json"))["groups"]
    is_split = kind in ("muon", "normuon", "soap")
    assert set(groups[-1]["tensors"]) == {names[0], *([] if is_split else names[2:])}
