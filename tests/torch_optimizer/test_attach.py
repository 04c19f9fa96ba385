"""`attach(trainer)`, beside the same runs with the trainer's own AdamW."""

import copy
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import optgraph.torch
from optgraph import OptgraphError, OptgraphWarning, custom, optimizers
from optgraph.torch.optimizer import core_of
from optgraph.torch.transformers import OptgraphCallback, attach
from tests.support import run_command
from tests.torch_optimizer.architectures import LANGUAGE_MODELS, names_under
from tests.torch_optimizer.models import Average, assert_models_equal, tiny_gpt
from tests.warm import run_ranks

ROWS = torch.randint(32, (12, 8), generator=torch.Generator().manual_seed(0))
# A larger eps keeps rounding from deciding the steps of weights whose true gradient is 0.
CHOSEN = {"learning_rate": 0.01, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "weight_decay": 0.1}
HIDDEN = {
    f"transformer.h.0.{x}.weight" for x in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
}


def trainer_of(folder, model=None, kind=Trainer, **options):
    usual = {"max_steps": 4, "per_device_train_batch_size": 2, "logging_steps": 1}
    usual |= {"save_strategy": "no", "report_to": [], "use_cpu": True, "disable_tqdm": True}
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    arguments = TrainingArguments(folder, **usual | options)
    return kind(model or tiny_gpt(), arguments, train_dataset=rows)


def groups_of(trainer, *choice, **given):
    attach(trainer, *choice, **given)
    return trainer.create_optimizer().param_groups


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_same_run(ours, stock):
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())
    assert logged(ours, "learning_rate") == logged(stock, "learning_rate")
    if norms := logged(stock, "grad_norm"):  # An old Trainer logs none without a clip.
        assert logged(ours, "grad_norm") == pytest.approx(norms, 1e-4)


SCHEDULES = [
    *({"lr_scheduler_type": x} for x in ("linear", "cosine", "polynomial", "inverse_sqrt")),
    {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-5}},
]
ARGUMENTS = st.builds(
    dict.__or__,
    st.sampled_from(SCHEDULES),
    st.fixed_dictionaries(
        {"adam_epsilon": st.floats(1e-4, 1e-2), "learning_rate": st.floats(1e-3, 2e-2)},
        optional={
            "adam_beta1": st.floats(0, 0.99),
            "adam_beta2": st.floats(0.5, 0.9999),
            "weight_decay": st.floats(0, 1),
            "max_grad_norm": st.sampled_from([0, 0.01, 0.5, 100]),
            "warmup_steps": st.integers(1, 3),
            "gradient_accumulation_steps": st.sampled_from([2, 4]),
            "label_smoothing_factor": st.just(0.1),
            "optim": st.just("adamw_torch"),
            "seed": st.integers(0, 9),
        },
    ),
)


@pytest.mark.parametrize("count", [5, pytest.param(60, marks=pytest.mark.slow)])
def test_a_run_matches_the_trainers_own_adamw(tmp_path, count):
    @settings(max_examples=count)
    @given(ARGUMENTS)
    @example(CHOSEN | {"adam_beta1": 0.5, "max_grad_norm": 0.01, "warmup_steps": 1})
    @example(CHOSEN | {"max_grad_norm": 0})
    def check(options):
        (stock := trainer_of(tmp_path, **options)).train()
        attach(ours := trainer_of(tmp_path, **options))
        # Neither to clip nor to log does the trainer read the gradients.
        ours.accelerator.clip_grad_norm_ = ours.accelerator.unscale_gradients = None
        ours.train()
        assert type(ours.optimizer.optimizer) is optgraph.torch.AdamW
        assert len(logged(ours, "grad_norm")) == 4
        assert_same_run(ours, stock)

    check()


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_checkpoint_resumes_with_the_limit_that_the_trainer_has_now(tmp_path, is_ours):
    first = trainer_of(tmp_path, **CHOSEN, save_strategy="steps", save_steps=2)
    if is_ours:
        attach(first)
    first.train()
    stock, ours = (trainer_of(tmp_path, **CHOSEN, max_grad_norm=0.01) for _ in range(2))
    attach(ours)
    for trainer in (stock, ours):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same_run(ours, stock)
    for trainer in (stock, ours):
        trainer.args.max_grad_norm = 0.3
        torch.manual_seed(0)
        trainer.train()
    assert_same_run(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "now"), [(1.0, 0.01), (0.01, 0), (0, 0.01)])
@pytest.mark.parametrize("place", ["arguments", "attach", "manifest"])
def test_a_resumed_run_has_the_clip_that_is_given_now(tmp_path, before, now, place):
    def trained(limit, place, resume=None):
        options = {"save_strategy": "steps", "save_steps": 2} if resume is None else {}
        if place in ("stock", "arguments"):
            options["max_grad_norm"] = limit
        trainer = trainer_of(tmp_path / place, **CHOSEN, **options)
        if place == "manifest" and limit:
            attach(trainer, {"clip": {"norm": limit}})
        elif place == "manifest":
            attach(trainer, {}, max_grad_norm=0)
        elif place != "stock":
            attach(trainer, **({"max_grad_norm": limit} if place == "attach" else {}))
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / place / resume))
        return trainer

    for each in ("stock", place):
        trained(before, each)
    assert_same_run(trained(now, place, "checkpoint-2"), trained(now, "stock", "checkpoint-2"))


@pytest.mark.slow
def test_a_resumed_run_follows_a_manifests_longer_schedule(tmp_path):
    def trainer_for(steps, **options):
        trainer = trainer_of(tmp_path, **CHOSEN, max_steps=steps, **options)
        attach(trainer, {"schedule": {"kind": "linear", "total_steps": steps}})
        return trainer

    trainer_for(4, save_strategy="steps", save_steps=2).train()
    (longer := trainer_for(8)).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    expected = [0.01 * (8 - step) / 8 for step in range(2, 8)]
    assert logged(longer, "learning_rate")[2:] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["muon", "lion", {"optimizer": "lion"}])
def test_another_optimizers_checkpoint_is_refused_by_its_name(tmp_path, choice):
    attach(first := trainer_of(tmp_path, save_strategy="steps", save_steps=2))
    first.train()
    attach(trainer := trainer_of(tmp_path), choice)
    with pytest.raises(OptgraphError, match="cannot resume from .*checkpoint-2.*what that run had"):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))


def test_a_decay_that_a_callback_has_set_is_resumed_unless_another_is_given(tmp_path):
    class Slowing(TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **given):
            if state.global_step == 1:
                optimizer.optimizer.ema.decay = 0.75

    def trained(decay, resume=None):
        trainer = trainer_of(tmp_path, **CHOSEN, save_strategy="steps", save_steps=1)
        attach(trainer, ema_decay=decay)
        trainer.add_callback(Slowing())
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / resume))
        return trainer

    unbroken = trained(0.25)
    for checkpoint in ("checkpoint-2", "checkpoint-3"):  # The first of these runs saves the second.
        assert_models_equal(trained(0.25, checkpoint).model, unbroken.model)
    assert trained(0.5, "checkpoint-3").optimizer.optimizer.ema.decay == 0.5


@pytest.mark.parametrize("choice", ["adamw", {}])
def test_a_parameter_that_is_unfrozen_later_is_clipped_or_refused(tmp_path, choice):
    class Unfreezing(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **given):
            model.transformer.wpe.requires_grad_(state.global_step >= 2)

    def trainer_for(is_frozen, is_ours=True):
        trainer = trainer_of(tmp_path, **CHOSEN, max_grad_norm=0.01)
        trainer.model.transformer.wpe.requires_grad_(not is_frozen)
        trainer.add_callback(Unfreezing())
        if is_ours:
            attach(trainer, choice)
        return trainer

    with pytest.raises(OptgraphError, match="the optimizer lacks 'transformer.wpe.weight'"):
        trainer_for(is_frozen=True).train()
    (stock := trainer_for(is_frozen=False, is_ours=False)).train()
    (ours := trainer_for(is_frozen=False)).train()
    assert_same_run(ours, stock)


def test_the_clip_follows_a_limit_that_changes_during_a_run(tmp_path):
    class Tightening(TrainerCallback):
        def on_step_begin(self, args, state, control, **given):
            args.max_grad_norm = [100, 0.01, 0, 0.5][state.global_step]

    (stock := trainer_of(tmp_path, **CHOSEN)).add_callback(Tightening())
    stock.train()
    attach(ours := trainer_of(tmp_path, **CHOSEN))
    ours.add_callback(Tightening())
    ours.train()
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


class ByHand(Trainer):
    """Muon for the hidden layers and AdamW for the rest, written out with the names of a model."""

    hidden = frozenset()

    def create_optimizer(self, model=None):
        named, decayed = (
            dict(self.model.named_parameters()),
            self.get_decay_parameter_names(self.model),
        )
        adamw = {"kind": "adamw", "lr": 0.01, "betas": (0.9, 0.9), "eps": 1e-4}
        groups = [
            {"params": [named[x] for x in named if x in self.hidden], "weight_decay": 0.1},
            {"params": [named[x] for x in decayed if x in named and x not in self.hidden]},
            {"params": [named[x] for x in named if x not in decayed], "weight_decay": 0},
        ]
        groups[1:] = [adamw | {"weight_decay": 0.1} | group for group in groups[1:]]
        self.optimizer = optgraph.torch.Muon(groups, 0.01, adjust_lr_fn="match_rms_adamw")
        return self.optimizer


class Averaging(TrainerCallback):
    def __init__(self, model, decay):
        self.average = Average(model, decay)

    def on_optimizer_step(self, *_, **__):
        self.average.update()


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "gpt2")) for x in LANGUAGE_MODELS]
)
def test_muon_with_an_ema_trains_resumes_exactly_and_saves_the_average(tmp_path, name):
    architecture = LANGUAGE_MODELS[name]
    options = CHOSEN | {"max_steps": 6, "save_strategy": "steps", "save_steps": 3}

    def trained(folder, resume=None):
        trainer = trainer_of(tmp_path / folder, architecture.model(), **options)
        attach(trainer, "muon", ema_decay=0.999)
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model(tmp_path / folder / "final")
        return trainer

    def opened(folder):
        return type(whole.model).from_pretrained(tmp_path / folder)

    whole = trained("whole")
    hidden, groups = architecture.hidden_names(whole.model), whole.optimizer.param_groups
    assert names_under(groups, None) == hidden
    assert names_under(groups, "adamw") == dict(whole.model.named_parameters()).keys() - hidden

    by_hand = trainer_of(tmp_path, architecture.model(), ByHand, **CHOSEN, max_steps=6)
    by_hand.hidden = hidden
    by_hand.add_callback(averaging := Averaging(by_hand.model, 0.999))
    by_hand.train()
    last = opened("whole/checkpoint-6")
    torch.testing.assert_close(last.state_dict(), by_hand.model.state_dict(), atol=1e-4, rtol=0)
    torch.testing.assert_close(opened("whole/final").state_dict(), averaging.average.state_dict())
    losses = [x(input_ids=ROWS, labels=ROWS).loss for x in (last, architecture.model().eval())]
    assert losses[0] < losses[1]

    trained("resumed", str(tmp_path / "whole/checkpoint-3"))
    for folder in ("checkpoint-6", "final"):
        assert_models_equal(opened(f"resumed/{folder}"), opened(f"whole/{folder}"))


def numbers_of(groups, *keys):
    return [tuple(group.get(key) for key in keys) for group in groups]


def test_what_is_given_wins_and_keeps_the_trainers_groups(tmp_path):
    trainer = trainer_of(tmp_path)
    groups = groups_of(trainer, "muon", lr=0.003, weight_decay=0.2, betas=(0.5, 0.6), momentum=0.8)
    assert numbers_of(groups, "lr", "weight_decay", "betas", "momentum") == [
        (0.003, 0.2, None, 0.8),
        (0.003, 0.2, (0.5, 0.6), None),
        (0.003, 0, (0.5, 0.6), None),
    ]
    assert (trainer.args.learning_rate, trainer.args.weight_decay) == (5e-5, 0)
    # Muon's original rate would ruin the embeddings and the norms.
    groups = groups_of(trainer_of(tmp_path, **CHOSEN), "muon", lr=0.02, adjust_lr_fn="original")
    assert numbers_of(groups, "lr", "eps") == [(0.02, 1e-7), (0.01, 1e-4), (0.01, 1e-4)]


@pytest.mark.parametrize(
    ("options", "choice", "given", "ignored"),
    [
        ({"learning_rate": 0.01}, "adamw", {"lr": 0.02}, "learning_rate of 0.01"),
        ({"weight_decay": 0.3}, "adamw", {"weight_decay": 0}, "weight_decay of 0.3"),
        ({"adam_beta2": 0.9}, "adamw", {"betas": (0.9, 0.99)}, "adam_beta2 of 0.9"),
        ({"adam_epsilon": 1e-4}, "sgd", {}, "adam_epsilon of 0.0001"),
        ({"learning_rate": 0.01}, {"optimizer": {"kind": "sgd", "lr": 1}}, {}, "learning_rate"),
        ({"optim_args": "momentum=0.9"}, "sgd", {}, "optim_args"),
        ({"max_grad_norm": 0.3}, "adamw", {"max_grad_norm": 0.4}, "max_grad_norm=0.3"),
        ({"max_grad_norm": 0.3}, "adamw", {"max_grad_norm": 0}, "max_grad_norm=0.3"),
    ],
)
def test_no_setting_is_dropped_silently(tmp_path, options, choice, given, ignored):
    attach(trainer := trainer_of(tmp_path, max_steps=1, **options), choice, **given)
    with pytest.warns(OptgraphWarning, match=f"{ignored}.* is ignored"):
        trainer.train()


@pytest.mark.parametrize("choice", ["adamw", {"clip": {"norm": 0.01}}])
def test_a_limit_of_0_turns_every_clip_off(tmp_path, choice):
    (stock := trainer_of(tmp_path, **CHOSEN, max_grad_norm=0)).train()
    attach(ours := trainer_of(tmp_path, **CHOSEN), choice, max_grad_norm=0)
    ours.train()
    assert min(logged(ours, "grad_norm")) > 1
    assert_same_run(ours, stock)


@pytest.mark.parametrize("limit", [0, 1])
def test_the_logged_norm_counts_a_sparse_gradient(tmp_path, limit):
    (stock := trainer_of(tmp_path, max_steps=1)).train()
    ours = trainer_of(tmp_path, max_steps=1)
    ours.model.transformer.wpe.sparse = True
    attach(ours, max_grad_norm=limit)
    ours.train()
    assert logged(ours, "grad_norm") == [pytest.approx(*logged(stock, "grad_norm"), 1e-4)]


def test_sparse_adam_refuses_the_trainers_weight_decay(tmp_path):
    attach(trainer := trainer_of(tmp_path, weight_decay=0.1), "sparse_adam")
    with pytest.raises(OptgraphError, match="SparseAdam does not support weight_decay"):
        trainer.train()


@pytest.mark.slow
@pytest.mark.parametrize("kind", optimizers.OPTIMIZERS)
def test_every_kind_trains_with_the_trainers_numbers(tmp_path, kind):
    defaults = optimizers.find(kind).defaults()
    decay = 0 if kind == "sparse_adam" else 0.1
    options = {"weight_decay": decay} | ({"adam_beta2": 0.9} if "betas" in defaults else {})
    attach(trainer := trainer_of(tmp_path, **options), kind, ema_decay=0.5)
    trainer.train()
    groups = trainer.optimizer.param_groups
    is_split = kind in ("muon", "normuon", "soap")
    assert (names_under(groups, None) == HIDDEN) == is_split
    rate = defaults["lr"] if kind in ("prodigy", "adadelta", "adafactor") else 5e-5
    assert {group["initial_lr"] for group in groups} == {rate}
    assert [group["weight_decay"] for group in groups] == [decay] * (1 + is_split) + [0]
    if "betas" in defaults:
        assert groups[0]["betas"] == (0.9, 0.9, *defaults["betas"][2:])
    assert not trainer.model.lm_head.weight.equal(tiny_gpt().lm_head.weight)


@custom.rule
def signum(param, grad, m=custom.state(holds="mean"), lr=1e-4, beta=0.9, weight_decay=0.0):
    m = beta * m + (1 - beta) * grad
    return {"param": param - lr * (custom.sign(m) + weight_decay * param), "m": m}


@pytest.mark.slow
def test_a_rule_trains_the_same_by_itself_and_from_a_manifests_file(tmp_path):
    (tmp_path / "configs").mkdir()
    signum.save(tmp_path / "configs/signum.onnx")
    path = tmp_path / "configs/run.yaml"
    path.write_text(
        yaml.dump({"optimizer": {"kind": "custom", "graph": "signum.onnx", "beta": 0.5}})
    )
    options = {"learning_rate": 0.01, "weight_decay": 0.1}
    theirs = trainer_of(tmp_path, **options)
    theirs.optimizer_cls_and_kwargs = (
        optgraph.torch.optimizer_class(signum),
        {"lr": 0.01, "beta": 0.5, "max_grad_norm": 1},
    )
    theirs.add_callback(OptgraphCallback(theirs))
    theirs.train()
    for choice, more in ((signum, {"beta": 0.5}), (str(path), {}), (path, {})):
        attach(ours := trainer_of(tmp_path, **options), choice, **more)
        ours.train()
        assert_models_equal(ours.model, theirs.model)


@custom.rule
def noting(param, grad, loss, seen=custom.state(), lr=1e-3):
    return {"param": param - lr * grad, "seen": seen + loss}


@pytest.mark.slow
def test_a_rule_gets_the_loss_that_the_trainer_logs(tmp_path):
    attach(trainer := trainer_of(tmp_path, gradient_accumulation_steps=2), noting)
    trainer.train()
    seen = trainer.optimizer.state[trainer.model.lm_head.weight]["seen"]
    assert seen[0, 0].item() == pytest.approx(sum(logged(trainer, "loss")), 1e-4)


def test_the_trainer_fills_what_a_manifest_leaves_out(tmp_path):
    def trained(choice, resume=None):
        trainer = trainer_of(tmp_path, **CHOSEN, save_strategy="steps", save_steps=2)
        attach(trainer, choice, ema_decay=0.999)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model

    expected = trained("muon")
    assert_models_equal(trained({"optimizer": "muon"}), expected)
    assert_models_equal(trained({"optimizer": "muon"}, str(tmp_path / "checkpoint-2")), expected)


def test_a_manifest_keeps_its_meaning(tmp_path):
    own = [
        {"match": "*.wpe.*", "frozen": True},
        {"name": "mlp", "match": "*.mlp.c_fc.*", "kind": "adamw", "eps": 0.5},
    ]
    (model := tiny_gpt()).transformer.ln_f.requires_grad_(False)
    manifest = {"optimizer": {"kind": "muon", "lr": 0.02}, "groups": own}
    groups = groups_of(trainer := trainer_of(tmp_path, model, **CHOSEN), copy.deepcopy(manifest))
    assert numbers_of(groups, "name", "lr", "weight_decay", "eps") == [
        ("mlp", 0.01, 0.1, 0.5),
        ("mlp/2", 0.01, 0, 0.5),
        ("default/1", 0.02, 0.1, 1e-7),
        ("default/2", 0.01, 0.1, 1e-4),
        ("default/3", 0.01, 0, 1e-4),
    ]
    assert set(groups[2]["param_names"]) == {name for name in HIDDEN if "c_fc" not in name}
    assert groups[3]["param_names"] == ["transformer.wte.weight"]
    assert not any("ln_f" in name for name in groups[4]["param_names"])
    assert trainer.optimizer.state_dict()["param_groups"][2]["adjust_lr_fn"] == "original"


@pytest.mark.slow
def test_adamws_part_shares_what_a_manifest_gives_its_matrix_rule(tmp_path):
    def of_adamw(**optimizer):
        groups = groups_of(trainer := trainer_of(tmp_path), {"optimizer": optimizer})
        saved = trainer.optimizer.state_dict()["param_groups"]
        assert set(groups[0]["param_names"]) == HIDDEN
        return set(numbers_of(saved[1:], "lr", "weight_decay", "betas", "eps", "maximize"))

    soap = {"lr": 0.003, "weight_decay": 0.3, "betas": [0.5, 0.6], "eps": 0.1, "maximize": True}
    assert of_adamw(kind="soap", **soap) == {(0.003, 0.3, (0.5, 0.6), 0.1, True)}
    muon = {"kind": "muon", "lr": 0.003, "eps": 0.1}
    assert of_adamw(**muon) == {(5e-5, 0, (0.9, 0.999), 1e-8, False)}
    scaled = of_adamw(**muon, adjust_lr_fn="match_rms_adamw")
    assert scaled == {(0.003, 0, (0.9, 0.999), 1e-8, False)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheduler", "key"), [("cosine_with_min_lr", "min_lr"), ("polynomial", "lr_end")]
)
def test_a_schedulers_least_rate_is_on_the_trainers_scale(tmp_path, scheduler, key):
    options = CHOSEN | {"lr_scheduler_type": scheduler, "lr_scheduler_kwargs": {key: 0.005}}
    attach(trainer := trainer_of(tmp_path, **options), "muon", adjust_lr_fn="original", lr=0.1)
    trainer.train()
    assert [x["lr"] for x in trainer.optimizer.param_groups] == pytest.approx([0.05, 0.005, 0.005])


@pytest.mark.slow
def test_a_manifests_schedule_takes_the_place_of_the_trainers(tmp_path):
    (stock := trainer_of(tmp_path, **CHOSEN, warmup_steps=2)).train()
    schedule = {"kind": "linear", "warmup_steps": 2, "total_steps": 4}
    attach(ours := trainer_of(tmp_path, **CHOSEN), {"schedule": schedule})
    ours.train()
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


@pytest.mark.slow
def test_a_manifest_may_skip_single_tensors_where_the_trainer_does_not_clip(tmp_path):
    attach(trainer := trainer_of(tmp_path, max_grad_norm=0), {"skip_nonfinite": "tensor"})
    assert core_of(trainer.create_optimizer()).spec.skips_tensors


@pytest.mark.slow
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_the_manifest_that_init_writes_trains_as_the_kind_does(tmp_path, name):
    def trained(choice, **options):
        trainer = trainer_of(tmp_path, LANGUAGE_MODELS[name].model(), **options)
        attach(trainer, choice)
        trainer.train()
        return trainer.model

    LANGUAGE_MODELS[name].model().save_pretrained(tmp_path / "base")
    run_command("init", tmp_path / "base", "--optimizer", "muon", "-o", tmp_path / "muon.yaml")
    found = trained(tmp_path / "muon.yaml").state_dict()
    expected = trained("muon", learning_rate=1e-4, weight_decay=0.01).state_dict()
    # The trainer does not decay T5's table of biases, which changes it by a millionth.
    torch.testing.assert_close(found, expected)


class WithOwnGroups(Trainer):
    """It has a rate for a part of the model, and a loss with a weight."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.scale = nn.Parameter(torch.tensor(3.0))

    def create_optimizer(self, model=None):
        if self.optimizer is None:
            first, *others = self.model.parameters()
            groups = [{"params": [first, self.scale], "lr": 0.003, "name": "slow"}]
            groups.append({"params": others, "amsgrad": False})
            self.optimizer = torch.optim.AdamW(groups, self.args.learning_rate, eps=1e-4)
        return self.optimizer

    def compute_loss(self, *arguments, **options):
        return self.scale * super().compute_loss(*arguments, **options)


def test_a_subclass_keeps_its_groups_and_its_clip_of_the_model_alone(tmp_path):
    stock, ours, third = (
        trainer_of(tmp_path, kind=WithOwnGroups, learning_rate=0.01) for _ in "abc"
    )
    attach(ours)
    for trainer in (stock, ours):
        torch.manual_seed(0)
        trainer.train()
    assert_same_run(ours, stock)
    assert ours.scale.item() == pytest.approx(stock.scale.item()) != 3
    assert ours.optimizer.param_groups[0]["name"] == "slow"
    with pytest.raises(OptgraphError, match="outside its model.*give attach a kind"):
        groups_of(third, {"optimizer": "adamw"})


def test_each_run_of_a_model_init_gets_a_new_optimizer(tmp_path):
    attach(trainer := trainer_of(tmp_path, **CHOSEN), ema_decay=0.5)
    trainer.model_init = tiny_gpt
    trainer.train()
    first, optimizer = trainer.model, trainer.optimizer.optimizer
    trainer.train()
    assert trainer.model is not first and trainer.optimizer.optimizer is not optimizer
    assert_models_equal(trainer.model, first)


@pytest.mark.slow
def test_the_average_includes_batch_norms_statistics(tmp_path):
    (model := tiny_gpt()).transformer.ln_f = nn.BatchNorm1d(8)
    attach(trainer := trainer_of(tmp_path, model, **CHOSEN), ema_decay=0.5)
    means = []
    model.register_forward_hook(
        lambda *_: means.append(model.transformer.ln_f.running_mean.clone())
    )
    trainer.train()
    expected = means[0] / 8 + means[1] / 8 + means[2] / 4 + means[3] / 2
    torch.testing.assert_close(model.transformer.ln_f.running_mean, expected)


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["muon", {"optimizer": "muon"}])
def test_guards_and_several_averages_are_passed_on_and_resume_exactly(tmp_path, choice):
    averages = [{"decay": 0.5}, {"name": "long", "decay": 0.9}]
    guards = {"clip": {"kind": "zclip"}, "skip_spikes": {"loss": True}, "norms": True}

    def trained(resume=None):
        trainer = trainer_of(tmp_path, **CHOSEN, save_strategy="steps", save_steps=2)
        attach(trainer, choice, **guards, ema=averages)
        trainer.accelerator.clip_grad_norm_ = None
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model, trainer.optimizer.optimizer

    model, optimizer = trained()
    spec = core_of(optimizer).spec
    assert (spec.clip, spec.skips_loss_spikes, spec.norms) == ("zclip", True, True)
    first, long = (x.get_params() for x in (optimizer.ema, optimizer.emas["long"]))
    torch.testing.assert_close(dict(model.named_parameters()), first, rtol=0, atol=0)
    assert not long["transformer.wte.weight"].equal(model.lm_head.weight)
    resumed, its_optimizer = trained(str(tmp_path / "checkpoint-2"))
    assert_models_equal(resumed, model)
    torch.testing.assert_close(its_optimizer.emas["long"].get_params(), long, rtol=0, atol=0)


@pytest.mark.slow
def test_adagc_takes_the_place_of_the_trainers_clip_in_backward_too(tmp_path):
    def trained(**more):
        attach(trainer := trainer_of(tmp_path, **CHOSEN), clip={"kind": "adagc"}, **more)
        trainer.train()
        assert len(logged(trainer, "grad_norm")) == 4
        return trainer.model

    assert_models_equal(trained(in_backward=True), trained())


def test_a_step_in_backward_needs_a_clip_that_works_there(tmp_path):
    attach(trainer := trainer_of(tmp_path), in_backward=True)
    with pytest.raises(OptgraphError, match="max_grad_norm=1 would find no gradients.*adagc"):
        trainer.train()
    options = CHOSEN | {"max_grad_norm": 0, "gradient_accumulation_steps": 2}
    (stock := trainer_of(tmp_path, **options)).train()
    attach(ours := trainer_of(tmp_path, **options), in_backward=True)
    ours.train()
    assert ours.optimizer.optimizer.in_backward
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


@pytest.mark.parametrize(
    ("choice", "given", "problem"),
    [
        ("moon", {}, "unknown optimizer 'moon'"),
        ("nowhere.yaml", {}, "cannot read the manifest"),
        (Path("nowhere"), {}, "cannot read the manifest"),
        (torch.optim.AdamW, {}, "takes a kind such as 'muon'"),
        ("adamw", {"ema_decy": 0.9}, "no setting 'ema_decy'; did you mean 'ema_decay'"),
        ("sgd", {"betas": (0.9, 0.9)}, "sgd has no setting 'betas'"),
        ("adamw", {"lr": -1}, "lr: "),
        ("adamw", {"max_grad_norm": "much"}, "max_grad_norm: "),
        ({"optimiser": "sgd"}, {}, "unknown key 'optimiser'"),
        ({"optimizer": "sgd"}, {"lr": 0.1}, "give 'lr' in the manifest"),
    ],
)
def test_a_mistake_is_refused_at_once_and_changes_nothing(tmp_path, choice, given, problem):
    trainer = trainer_of(tmp_path)
    before = vars(trainer).keys() | trainer.callback_handler.callbacks
    with pytest.raises(OptgraphError, match=problem):
        attach(trainer, choice, **given)
    assert vars(trainer).keys() | trainer.callback_handler.callbacks == before


def test_another_optimizer_is_not_replaced(tmp_path):
    with pytest.raises(OptgraphError, match="has optim='adafactor'"):
        attach(trainer_of(tmp_path, optim="adafactor"))
    (trainer := trainer_of(tmp_path)).optimizer_cls_and_kwargs = torch.optim.SGD, {}
    with pytest.raises(OptgraphError, match="has optimizer_cls_and_kwargs"):
        attach(trainer)
    (trainer := trainer_of(tmp_path)).create_optimizer()
    with pytest.raises(OptgraphError, match="has an optimizer or a scheduler already"):
        attach(trainer)
    attach(trainer := trainer_of(tmp_path), ema_decay=0.5)
    trainer.optimizer = optgraph.torch.SGD(trainer.model.parameters())
    with pytest.raises(OptgraphError, match="has an optimizer or a scheduler already"):
        trainer.train()
    attach(trainer := trainer_of(tmp_path, kind=ByHand))
    with pytest.raises(OptgraphError, match="this ByHand makes a Muon"):
        trainer.train()
    for again in (attach, OptgraphCallback):
        with pytest.raises(OptgraphError, match="has been attached"):
            again(trainer)


def test_a_scheduler_of_the_replaced_optimizer_is_refused(tmp_path):
    class Eager(Trainer):
        def create_optimizer(self, model=None):
            self.create_scheduler(4, super().create_optimizer())

    attach(trainer := trainer_of(tmp_path, kind=Eager))
    with pytest.raises(OptgraphError, match="makes its scheduler in create_optimizer"):
        trainer.train()


@pytest.mark.slow
def test_ddp_and_fsdp2_match_the_trainers_own_run_and_resume_exactly(tmp_path):
    result = run_ranks(2, Path(__file__).with_name("attached_ranks.py"), tmp_path)
    assert result.returncode == 0 and result.stdout.count("agreed") == 6, result.stderr


@pytest.mark.slow
def test_deepspeed_keeps_its_clip_and_matches_the_trainers_own_run(tmp_path):
    result = run_ranks(2, Path(__file__).with_name("attached_zero.py"), tmp_path)
    assert result.returncode == 0 and result.stdout.count("agreed") == 2, result.stderr
