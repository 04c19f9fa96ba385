"""Every class beside its oracle, and parameter groups of other kinds."""

import copy
import inspect
import pickle
import re

import pytest
import torch

import optgraph.torch
from optgraph import OptgraphError
from optgraph.format.torch_optim import NAMES
from optgraph.torch import AdamW, AdEMAMix, Lion, Optimizer, StableAdamW
from tests.rules.oracles import IN_OPTAX, oracle_of
from tests.support import assert_same_update
from tests.torch_optimizer.models import assert_models_close, assert_models_equal, network, run
from tests.torch_optimizer.test_loading import resume

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

CLASSES = {k: getattr(optgraph.torch, x.ours) for k, x in NAMES.items()}
IN_TORCH = [kind for kind in CLASSES if NAMES[kind].is_in_torch]


def weights(kind=None):
    """torch's Muon takes only matrices, its Adafactor no empty tensor, and SparseAdam only rows."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(5, 7), (3, 2, 3, 3), (33,), (), (3, 0)]
    shapes = {"muon": [(5, 7), (9, 4)], "adafactor": shapes[:-1]}.get(kind, shapes)
    shapes = shapes[:3] if kind == "sparse_adam" else shapes
    return [torch.randn(x, generator=generator).requires_grad_() for x in shapes]


def members(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def take_steps(steps, *optimizers):
    for step in steps:
        for optimizer in optimizers:
            generator = torch.Generator().manual_seed(step + 1)
            for p in members(optimizer):
                p.grad = torch.randn(p.shape, generator=generator)
                if isinstance(optimizer, torch.optim.SparseAdam):
                    p.grad = p.grad.to_sparse(1)
            optimizer.step()


def assert_alike(a, b):
    """Both have taken at most eight steps from `weights()`."""
    generator = torch.Generator().manual_seed(0)
    for x, y in zip(members(a), members(b), strict=True):
        assert_same_update(x.detach(), y.detach(), torch.randn(x.shape, generator=generator), 8)


def entry_of(kind):
    from torch.testing._internal.common_optimizers import optim_db

    return next(x for x in optim_db if x.optim_cls is oracle_of(kind))


# NorMuon has the arguments of Muon, and not those of the class whose update it has.
@pytest.mark.parametrize("kind", [kind for kind in CLASSES if kind not in IN_OPTAX])
def test_the_arguments_are_the_oracles(kind):
    oracle = oracle_of("muon" if kind == "normuon" else kind)
    ours, theirs = (inspect.signature(x).parameters for x in (CLASSES[kind], oracle))
    theirs = {name: x for name, x in theirs.items() if x.kind != x.VAR_KEYWORD}
    added = {"soap": ["kl"], "normuon": ["beta2", "variance_eps"]}.get(kind, [])
    assert list(ours)[:-10] == [*theirs, *added]
    for name, argument in theirs.items():
        assert ours[name].kind == argument.kind
        # CAME's package refuses its own default rate, which is None.
        is_required = argument.default is argument.empty or (kind, name) == ("came", "lr")
        assert is_required or argument.default == ours[name].default, name


@pytest.mark.parametrize("kind", IN_TORCH)
def test_torchs_own_table_of_settings_with_the_states_traded_midway(kind, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # for Muon
    for case in entry_of(kind).optim_inputs_func(device="cpu"):
        makers = [CLASSES[kind], oracle_of(kind)]
        pair = [make(weights(kind), **case.kwargs) for make in makers]
        take_steps(range(4), *pair, whole := oracle_of(kind)(weights(kind), **case.kwargs))
        traded = [make(members(x)) for make, x in zip(makers[::-1], pair, strict=True)]
        for new, old in zip(traded, pair, strict=True):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
        take_steps(range(4, 8), *traded, whole)
        for optimizer in traded:
            assert_alike(optimizer, whole)


@pytest.mark.parametrize("kind", IN_TORCH)
def test_torchs_own_table_of_mistakes(kind):
    cases = entry_of(kind).optim_error_inputs_func("cpu", torch.float32)
    # The others are about what `foreach` and `fused` cannot do, or are warnings.
    invalid = [
        x for x in cases if re.search("^Invalid|should be [<>]|not supported", x.error_regex)
    ]
    invalid = [x for x in invalid if not re.search("fused|foreach", x.error_regex)]
    assert invalid
    for case in invalid:
        with pytest.raises(OptgraphError):
            given = case.optimizer_error_input
            CLASSES[kind](given.params or weights(), **given.kwargs)


@pytest.mark.parametrize(
    ("kind", "settings"), [("adagrad", {"initial_accumulator_value": 4}), ("nadam", {"lr": 0.1})]
)
def test_a_state_that_torch_does_not_start_from_0_crosses_before_the_first_step(kind, settings):
    ours, theirs = CLASSES[kind](weights(), **settings), oracle_of(kind)(weights())
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    (back := CLASSES[kind](weights())).load_state_dict(copy.deepcopy(theirs.state_dict()))
    whole = oracle_of(kind)(weights(), **settings)
    take_steps(range(2), ours, theirs, back, whole)
    for optimizer in (ours, theirs, back):
        assert_alike(optimizer, whole)


def test_a_scalar_state_can_be_replaced_and_shared():
    ours, theirs = CLASSES["nadam"](weights(), 0.1), oracle_of("nadam")(weights(), 0.1)
    take_steps(range(2), ours, theirs)
    for optimizer in (ours, theirs):
        first, *others = optimizer.state.values()
        first["mu_product"] = torch.tensor(0.75)
        for state in others:
            state |= {key: x.clone().share_memory_() for key, x in state.items()}
    kept = ours.state[members(ours)[1]]["mu_product"]
    take_steps(range(2, 4), ours, theirs)
    assert_alike(ours, theirs)
    assert float(kept) == pytest.approx(float(theirs.state[members(theirs)[1]]["mu_product"]))


@pytest.mark.parametrize("kind", CLASSES)
def test_a_step_keeps_the_tables_of_the_last(kind):
    take_steps([0], optimizer := CLASSES[kind](weights()))
    binding = optimizer._core.binding
    take_steps([1], optimizer)
    assert optimizer._core.binding is binding


def test_lion_trades_states_with_its_package():
    theirs, ours, back = (make(weights(), 0.1) for make in (oracle_of("lion"), Lion, Lion))
    take_steps(range(3), theirs, ours)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    (back := oracle_of("lion")(copy.deepcopy(members(ours)))).load_state_dict(
        copy.deepcopy(ours.state_dict())
    )
    take_steps(range(3, 6), theirs, ours, back)
    assert_alike(ours, theirs)
    assert_alike(back, theirs)


def test_no_class_takes_anothers_state_for_its_own():
    # These and NAdam mean the same by their moments, so torch lets them trade too.
    alike = {"adam", "adamw", "radam"}
    alike.add("sparse_adam")  # It has Adam's moments, and Adam's rule.
    for source, make in CLASSES.items():
        take_steps([0], saved := make(weights()))
        for target in CLASSES.keys() - {source} - (alike if source in (*alike, "nadam") else set()):
            with pytest.raises(OptgraphError, match="kind"):
                CLASSES[target](weights()).load_state_dict(saved.state_dict())


def test_what_an_oracle_has_and_we_lack_is_refused_by_name():
    with pytest.raises(OptgraphError, match="does not support gradient_release"):
        StableAdamW(weights(), gradient_release=True)
    with pytest.raises(OptgraphError, match="does not support gradient_release"):
        AdamW([{"params": weights(), "kind": "stable_adamw", "gradient_release": True}])
    with pytest.raises(TypeError, match="mask"):
        optgraph.torch.Lamb(weights(), mask=None)


def test_the_third_beta_and_alpha_can_be_scheduled():
    early = AdEMAMix(weights(), 0.1, (0.9, 0.99, 0.5), alpha=2)
    late = AdEMAMix(weights(), 0.1)
    late.param_groups[0] |= {"betas": (0.9, 0.99, 0.5), "alpha": 2}
    take_steps(range(3), early, late, usual := AdEMAMix(weights(), 0.1, (0.9, 0.99, 0.9), alpha=2))
    assert_alike(early, late)
    assert not torch.allclose(members(early)[0], members(usual)[0])
    late.param_groups[0]["betas"] = 0.9, 0.99
    with pytest.raises(OptgraphError, match="expected three numbers"):
        late.step()


SETTINGS = [
    {"kind": "stable_adamw", "lr": 0.01, "eps": 1e-3},
    {"kind": "sgd", "lr": 0.1, "momentum": 0.9},
    {"kind": "nadam", "eps": 1e-3},
]
LAYERS = [0, 1, 4, 6]


def groups_of(model):
    named = list(model.named_parameters())
    parts = [[x for x in named if x[0].startswith(f"{layer}.")] for layer in LAYERS]
    return [{"params": x, **own} for x, own in zip(parts, [*SETTINGS, {}], strict=True)]


def by_class():
    model = network()
    return model, optgraph.torch.RMSprop(groups_of(model), 0.003, eps=0.1, max_grad_norm=0.1)


def by_manifest():
    groups = [{"match": f"{n}.*", **own} for n, own in zip(LAYERS, SETTINGS, strict=False)]
    manifest = {"optimizer": {"kind": "rmsprop", "lr": 0.003, "eps": 0.1}, "clip": {"norm": 0.1}}
    return (model := network()), Optimizer(model, manifest | {"groups": groups})


class Several:
    def __init__(self, model):
        self.optimizers = []
        for group in groups_of(model):
            given = {"kind": "rmsprop", "lr": 0.003, "eps": 0.1} if len(group) == 1 else {}
            given |= group | {"params": [p for _, p in group["params"]]}
            self.optimizers.append(oracle_of(given.pop("kind"))(**given))

    def __getattr__(self, name):
        return lambda **options: [getattr(x, name)(**options) for x in self.optimizers]


@pytest.mark.parametrize("make", [by_class, by_manifest])
def test_groups_of_other_kinds_equal_several_optimizers(make, tmp_path):
    (model, optimizer), twin = make(), network()
    run(model, optimizer, range(5))
    run(twin, Several(twin), range(5), clip=0.1)
    assert_models_close(model, twin)
    assert "alpha" not in optimizer.param_groups[1]

    copies = [pickle.loads(pickle.dumps((model, optimizer))), make(), make(), make()]
    copies[1][0].load_state_dict(model.state_dict())
    copies[1][1].load_state_dict(optimizer.state_dict())
    for flat in (False, True):
        resume((model, optimizer), copies[2 + flat], tmp_path / str(flat), flat=flat)
    for pair in ((model, optimizer), *copies):
        run(*pair, range(5, 7))
        assert_models_equal(pair[0], model)


def test_a_group_of_another_kind_is_checked_as_that_kind():
    optimizer = StableAdamW(weights())
    for settings, message in [
        ({"kind": "lion", "eps": 0.1}, "kind lion does not take 'eps'"),
        ({"kind": "ademamix", "betas": (0.9, 0.99)}, "three numbers"),
        ({"kind": "sgd", "nesterov": True}, "needs a momentum"),
    ]:
        with pytest.raises(OptgraphError, match=message):
            optimizer.add_param_group({"params": weights(), **settings})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("kind", ["adagrad", "adadelta", "rmsprop"])
def test_torchs_sgd_with_no_counter_does_not_pass_for_an_unstarted_state(kind):
    take_steps([0], saved := torch.optim.SGD(weights(), 0.5, momentum=0.9))
    with pytest.raises(OptgraphError, match="another kind.*'dampening'"):
        (ours := CLASSES[kind](weights(), 0.1)).load_state_dict(saved.state_dict())
    assert ours.param_groups[0]["lr"] == 0.1


def test_a_misspelt_kind_is_refused_when_it_is_given_or_edited_in():
    with pytest.raises(OptgraphError, match="'moun' is no optimizer; did you mean 'muon'"):
        AdamW([{"params": weights(), "kind": "moun"}], 0.1)
    take_steps([0], optimizer := AdamW(weights(), 0.1))
    optimizer.param_groups[0]["kind"] = "embedding"
    with pytest.raises(OptgraphError, match="'embedding' is no optimizer; keep a label"):
        take_steps([1], optimizer)


def test_what_was_stored_with_labels_under_kind_and_precision_goes_on():
    """0.1 allowed such labels, and stored them as it stored any key of a group."""
    take_steps([0], ours := AdamW(weights(), 0.1), plain := torch.optim.AdamW(weights(), 0.1))
    labels = {"kind": "embedding", "precision": "high"}
    contents, state = copy.deepcopy((ours.__getstate__(), ours.state_dict()))
    contents["param_groups"][0] |= labels
    state["param_groups"][0] |= labels
    (unpickled := AdamW.__new__(AdamW)).__setstate__(contents)
    ours.load_state_dict(state)
    take_steps([1], ours, unpickled, plain)
    assert_alike(ours, plain)
    assert_alike(unpickled, plain)
    group = unpickled.param_groups[0]
    assert (group["kind_label"], group["precision_label"]) == ("embedding", "high")
