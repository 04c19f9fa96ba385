"""SOAP, NorMuon, Muon's tables, `split_rows` and `cautious` in PyTorch's groups."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

from optgraph import OptgraphError, OptgraphWarning
from optgraph.torch import SOAP, AdamW, Lion, Muon, NorMuon, Optimizer
from tests.rules import emerging
from tests.rules.oracles import oracle_of
from tests.rules.test_soap import ROUNDING
from tests.support import assert_close, assert_same_update
from tests.torch_optimizer.test_catalogue import members, take_steps

SLOW = pytest.mark.slow
TABLE = [[3.4445, -4.775, 2.0315], [2, -1.5, 0.5]]


def weights(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(x, generator=generator)) for x in shapes]


def through_a_file(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"precondition_1d": True, "max_precondition_dim": 12}, marks=SLOW)],
    ids=str,
)
def test_soap_goes_on_from_the_state_of_pytorch_optimizer(settings):
    """By then its factors have full rank, so any shapes can be compared."""
    shapes = [(4, 13), (12, 5), (6,), ()]
    theirs = oracle_of("soap")(weights(*shapes), 0.01, precondition_frequency=3, **settings)
    take_steps(range(14), theirs)
    start = [p.detach().clone() for p in members(theirs)]
    (ours := SOAP(copy.deepcopy(members(theirs)))).load_state_dict(through_a_file(theirs))
    take_steps(range(14, 22), ours, theirs)
    for found, expected, first in zip(members(ours), members(theirs), start, strict=True):
        assert_same_update(found.detach(), expected.detach(), first, 8, factor=ROUNDING)


def test_what_soap_does_not_do_is_refused_by_name():
    for settings in ({"merge_dims": True}, {"data_format": "channels_last"}):
        with pytest.raises(OptgraphError, match=f"SOAP does not support {next(iter(settings))}"):
            SOAP(weights((3, 4)), **settings)
    take_steps(range(2), theirs := oracle_of("soap")(weights((3, 2, 2))))
    with pytest.raises(OptgraphError, match="pytorch_optimizer: its SOAP has a factor for each"):
        SOAP(weights((3, 2, 2))).load_state_dict(theirs.state_dict())
    with pytest.raises(OptgraphError, match="pytorch_optimizer: adamw does not follow"):
        AdamW(weights((3, 2, 2))).load_state_dict(theirs.state_dict())
    assert "GG" in theirs.state[members(theirs)[0]]


@pytest.mark.parametrize(
    ("first", "edit", "message"),
    [
        ({}, {"max_precondition_dim": 3}, "has 'right', .* if max_precondition_dim or"),
        ({}, {"kl": True}, "lacks 'left_values', .* if kl or"),
        ({}, {"split_rows": 3}, r"split_rows=None, and its group has \[1, 1, 1\]"),
        pytest.param({"kl": True}, {"kl": False}, "has 'left_values', .* if kl or", marks=SLOW),
        pytest.param(
            {"split_rows": [1, 2]}, {"split_rows": [2, 1]}, r"split_rows=\[1, 2\], and", marks=SLOW
        ),
    ],
)
def test_soap_refuses_settings_that_would_change_the_meaning_of_its_state(first, edit, message):
    take_steps(range(2), optimizer := SOAP([{"params": weights((3, 4)), **first}]))
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.param_groups[0] |= edit
    with pytest.raises(OptgraphError, match=message):
        take_steps([2], optimizer)
    model = torch.nn.Linear(4, 3, bias=False)
    manifest = {"optimizer": {"kind": "soap", **first, **edit}}
    with pytest.raises(OptgraphError, match=message):
        Optimizer(model, manifest).load_state_dict(saved, keep_settings=True)


def test_a_misspelt_key_of_a_group_is_pointed_out():
    with pytest.warns(OptgraphWarning, match="'split_row' has no effect; .* 'split_rows'"):
        Muon([{"params": weights((3, 4)), "split_row": 3, "label": "qkv"}])


def test_a_table_of_coefficients_may_be_a_tensor():
    optimizer = Muon(weights((3, 4)), ns_coefficients=torch.tensor(TABLE, dtype=torch.float64))
    assert optimizer.param_groups[0]["ns_coefficients"] == tuple(map(tuple, TABLE))


@pytest.mark.parametrize("case", ["normuon", pytest.param("a list", marks=SLOW)])
def test_the_classes_follow_emerging_optimizers(case):
    settings, start = dict(emerging.SETTINGS[case]), emerging.tensors(None)
    params = {name: torch.tensor(x) for name, x in start.items()}
    optimizer = {"muon": Muon, "normuon": NorMuon}[settings.pop("kind")](
        params.values(), **settings
    )
    for step in range(emerging.STEPS):
        for name, grad in emerging.tensors(step).items():
            params[name].grad = torch.tensor(grad)
        optimizer.step()
    with np.load(emerging.RESULTS) as results:
        for name, p in params.items():
            assert_same_update(p, results[f"{case}: {name}"], start[name], emerging.STEPS, name, 8)


GROUPS = [
    pytest.param(Muon, {"ns_coefficients": TABLE, "split_rows": [4, 5, 3], "cautious": True}),
    pytest.param(NorMuon, {"ns_coefficients": "polar_express", "split_rows": 3}, marks=SLOW),
    pytest.param(SOAP, {"kl": True, "precondition_frequency": 2, "split_rows": 3}, marks=SLOW),
]


@pytest.mark.parametrize(("make", "settings"), GROUPS)
def test_a_split_weight_steps_as_its_pieces_do(make, settings):
    (fused,), split = weights((12, 5)), settings["split_rows"]
    sizes = 12 // split if isinstance(split, int) else split
    pieces = [x.detach().clone() for x in fused.split(sizes)]
    together = make([{"params": [fused], **settings}], 0.1)
    apart = make([{"params": pieces, **settings, "split_rows": None}], 0.1)
    for step in range(4):
        take_steps([step], together)
        for piece, grad in zip(pieces, fused.grad.split(sizes), strict=True):
            piece.grad = grad.clone()
        apart.step()
    assert_close(fused.detach(), torch.cat(pieces))


@pytest.mark.parametrize(("make", "settings"), GROUPS)
@pytest.mark.parametrize("by_manifest", [False, True])
def test_a_groups_settings_survive_a_file_and_a_pickle(make, settings, by_manifest):
    def made(params, own):
        if by_manifest:
            optimizer = {"kind": make.__name__.lower(), **settings}
            return Optimizer(torch.nn.ParameterList(params), {"optimizer": optimizer})
        return make([{"params": params, **own}])

    take_steps(range(3), first := made(weights((12, 5)), settings))
    (loaded := made(copy.deepcopy(members(first)), {})).load_state_dict(through_a_file(first))
    unpickled = pickle.loads(pickle.dumps(first))
    take_steps(range(3, 6), first, loaded, unpickled)
    for other in (loaded, unpickled):
        assert torch.equal(*members(other), *members(first))


def test_a_manifest_refuses_a_group_with_another_table_or_decay():
    manifest = {"optimizer": {"kind": "muon", "ns_coefficients": TABLE}}
    for edit in ({"ns_coefficients": "polar_express"}, {"cautious": True}):
        optimizer = Optimizer(torch.nn.ParameterList(weights((4, 5))), manifest)
        optimizer.param_groups[0] |= edit
        with pytest.raises(OptgraphError, match=f"has {next(iter(edit))}=.* its manifest decides"):
            take_steps([0], optimizer)


def test_bad_settings_are_refused_when_the_optimizer_is_made():
    for settings, message in [
        ({"ns_coefficients": "polar"}, "ns_coefficients: .*polar_express"),
        ({"ns_coefficients": [[1, 2]]}, "ns_coefficients: expected three numbers"),
        ({"ns_coefficients": TABLE, "ns_steps": 3}, "has triples for 2 iterations"),
        ({"split_rows": 5}, "12 rows cannot be divided into 5"),
    ]:
        with pytest.raises(OptgraphError, match=message):
            Muon([{"params": weights((12, 5)), **settings}])


@pytest.mark.parametrize("make", [AdamW, Lion])
def test_a_group_can_decay_cautiously(make):
    p = torch.tensor([2.0, 2.0, -2.0, -2.0])
    p.grad = torch.tensor([1.0, -1.0, 1.0, -1.0])
    make([{"params": [p], "cautious": True}], lr=0.1, weight_decay=0.5).step()
    assert_close(p, [1.8, 2.1, -2.1, -1.8])


def test_a_manifest_without_caution_saves_no_key_that_older_checkpoints_lack():
    optimizer = Optimizer(torch.nn.ParameterList(weights((4,))), {"optimizer": "lion"})
    assert "cautious" not in optimizer.state_dict()["param_groups"][0]
