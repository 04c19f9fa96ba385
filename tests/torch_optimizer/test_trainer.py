"""Real runs of transformers' Trainer, beside the same runs with torch's optimizer."""

import copy

import numpy as np
import peft
import pytest
import schedulefree
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from optgraph import OptgraphError, OptgraphWarning
from optgraph.torch import AdamW, AdamWScheduleFree, Optimizer
from optgraph.torch.transformers import OptgraphCallback
from tests.torch_optimizer.models import Average, assert_models_equal, tiny_gpt, watch_reports

MODEL = "distilbert/distilgpt2"
ROWS = torch.randint(32, (12, 8), generator=torch.Generator().manual_seed(0))
# A larger eps keeps rounding from deciding the steps of weights whose true gradient is 0.
SETTINGS = {"lr": 0.01, "eps": 1e-4}
SGD = {"optimizer": "sgd"}
OURS = SETTINGS | {"max_grad_norm": 0.5, "ema_decay": 0.5}


def made(model, folder, optimizer, rows=ROWS, **options):
    usual = {"max_steps": 6, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    usual |= {"weight_decay": 0.1, "logging_steps": 1, "save_steps": 3, "eval_steps": 3}
    quiet = {"report_to": [], "use_cpu": True, "disable_tqdm": True}
    data = [{"input_ids": row, "labels": row} for row in rows]
    is_class = isinstance(optimizer, tuple)
    return Trainer(
        model,
        TrainingArguments(folder, **usual | quiet | options),
        train_dataset=data,
        eval_dataset={"first": data[:2], "second": data[2:4]},
        **{"optimizer_cls_and_kwargs": optimizer}
        if is_class
        else {"optimizers": (optimizer, None)},
    )


def with_callback(*arguments, **options):
    trainer = made(*arguments, **options)
    trainer.add_callback(OptgraphCallback(trainer))
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


class Averaging(TrainerCallback):
    def __init__(self, model):
        self.average = Average(model, 0.5)

    def on_optimizer_step(self, *_, **__):
        self.average.update()


@pytest.mark.slow
def test_a_pretrained_model_follows_the_stock_run_and_resumes_without_the_callback(tmp_path):
    texts = [f"The {n} keepers of the light counted {n} ships" for n in ("two", "six", "ten")]
    rows = [torch.tensor(ids) for ids in AutoTokenizer.from_pretrained(MODEL)(texts)["input_ids"]]

    def losses(kind, saving="no", resume=None):
        dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)
        model = AutoModelForCausalLM.from_pretrained(MODEL, n_layer=2, **dropout)
        trainer = made(model, tmp_path, (kind, {"lr": 2e-4}), rows * 4, save_strategy=saving)
        trainer.train(resume_from_checkpoint=resume)
        assert type(trainer.optimizer.optimizer) is kind
        return logged(trainer, "loss")

    expected, whole = losses(torch.optim.AdamW), losses(AdamW, "steps")
    resumed = losses(AdamW, resume=str(tmp_path / "checkpoint-3"))
    assert len(expected) == 6 and expected[-1] < expected[0] / 2
    np.testing.assert_allclose(resumed, expected, rtol=1e-4)
    assert resumed == whole


def lora(model=None, **options):
    options |= {"target_modules": ["c_attn"], "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model or tiny_gpt(), peft.LoraConfig(**options))


def opened(folder):
    if (folder / "adapter_config.json").exists():
        assert all("lora_" in name for name in load_file(folder / "adapter_model.safetensors"))
        return peft.PeftModel.from_pretrained(tiny_gpt(), folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def loss_of(model, folder):
    return made(model, folder, None).evaluate()["eval_second_loss"]


@pytest.mark.parametrize("make", [tiny_gpt, lora])
def test_a_run_matches_torch_resumes_exactly_and_yields_its_average(tmp_path, make):
    theirs = (torch.optim.AdamW, SETTINGS)
    stock = made(make(), tmp_path / "stock", theirs, max_grad_norm=0.5, eval_strategy="steps")
    stock.add_callback(averaging := Averaging(stock.model))
    stock.train()
    assert min(logged(stock, "grad_norm")) > 0.5 or make is lora

    def ours(folder, resume=None):
        trainer = with_callback(make(), tmp_path / folder, (AdamW, OURS), eval_strategy="steps")
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model(tmp_path / folder / "final")
        assert trainer.args.max_grad_norm == 1
        return trainer, opened(tmp_path / folder / "final")

    whole, average = ours("whole")
    trained = opened(tmp_path / "whole/checkpoint-6")
    torch.testing.assert_close(trained.state_dict(), stock.model.state_dict())
    torch.testing.assert_close(average.state_dict(), averaging.average.state_dict())
    assert_models_equal(opened(tmp_path / "whole/checkpoint-6/ema/model"), average)
    assert_models_equal(whole.model, average)
    expected = loss_of(average, tmp_path)
    assert logged(whole, "eval_second_loss")[-1] == expected != loss_of(trained, tmp_path)

    _, its_average = ours("resumed", str(tmp_path / "whole/checkpoint-3"))
    assert_models_equal(opened(tmp_path / "resumed/checkpoint-6"), trained)
    assert_models_equal(its_average, average)


def test_a_packed_run_resumes_exactly(tmp_path):
    def trained(resume=None):
        model = tiny_gpt()
        model.resize_token_embeddings(300, mean_resizing=False)  # enough for 8 bits
        settings = OURS | {"precision": {"moments": "8bit", "master": "split16"}}
        trainer = with_callback(model.bfloat16(), tmp_path, (AdamW, settings))
        trainer.train(resume_from_checkpoint=resume)
        assert trainer.optimizer.state[model.lm_head.weight]["exp_avg.codes"].any()
        return model.state_dict(), trainer.optimizer.state_dict()["state"]

    whole = trained()
    torch.testing.assert_close(trained(str(tmp_path / "checkpoint-3")), whole, rtol=0, atol=0)


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_second_run_goes_on_from_the_trained_weights_unless_given_others(tmp_path, is_edited):
    class Interrupting(TrainerCallback):
        def on_step_begin(self, *_, **__):
            raise KeyboardInterrupt

    (trainer := with_callback(tiny_gpt(), tmp_path, (AdamW, OURS))).train()
    expected = opened(tmp_path / "checkpoint-6")
    if is_edited:
        for p, new in zip(
            trainer.model.parameters(), (expected := tiny_gpt()).parameters(), strict=True
        ):
            p.data.copy_(new)
    trainer.add_callback(Interrupting)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert_models_equal(trainer.model, expected)
    assert trainer.evaluate()["eval_second_loss"] == loss_of(expected, tmp_path)
    assert trainer.args.max_grad_norm == 1


def test_the_trainers_clip_is_not_applied_as_well(tmp_path):
    def trained(trainer):
        trainer.train()
        return trainer.model.state_dict()

    loose = (AdamW, SETTINGS | {"max_grad_norm": 100.0})
    unclipped = trained(made(tiny_gpt(), tmp_path, loose, max_grad_norm=0))
    with pytest.warns(OptgraphWarning, match="max_grad_norm=0.01 is ignored"):
        found = trained(with_callback(tiny_gpt(), tmp_path, loose, max_grad_norm=0.01))
    torch.testing.assert_close(found, unclipped, rtol=0, atol=0)


@pytest.mark.parametrize("make", [tiny_gpt, lora])
def test_the_best_model_is_the_average_that_scored_best(tmp_path, make):
    best = {"metric_for_best_model": "first_loss", "greater_is_better": True}
    trainer = with_callback(
        make(), tmp_path, (AdamW, OURS), eval_strategy="steps", load_best_model_at_end=True, **best
    )
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-3")
    assert_models_equal(trainer.model, opened(tmp_path / "checkpoint-3/ema/model"))
    assert trainer.evaluate()["eval_first_loss"] == trainer.state.best_metric


class ChangingModes(TrainerCallback):
    """A user's own hooks, as for the package schedulefree."""

    def on_step_end(self, args, state, control, optimizer, **given):
        optimizer.eval()

    def on_train_end(self, args, state, control, optimizer, **given):
        optimizer.train()

    on_prediction_step = on_step_begin = on_train_end


@pytest.mark.parametrize("decay", [None, 0.5])
@pytest.mark.parametrize("hooks", ["none", "first", "last"])
def test_a_schedule_free_run_saves_and_ends_with_the_weights_to_evaluate(tmp_path, decay, hooks):
    class Recording(Averaging):
        def on_optimizer_step(self, args, state, control, optimizer, model, **given):
            optimizer.eval()
            self.average.update()
            weights[state.global_step + 1] = copy.deepcopy(model.state_dict())

    weights, theirs = {}, (schedulefree.AdamWScheduleFree, SETTINGS)
    evaluation = "no" if hooks == "none" else "steps"
    stock = made(tiny_gpt(), tmp_path, theirs, save_strategy="no", eval_strategy=evaluation)
    stock.add_callback(recording := Recording(stock.model))
    stock.train()

    def ours(folder, resume=None):
        settings = (AdamWScheduleFree, SETTINGS | {"ema_decay": decay})
        trainer = made(tiny_gpt(), tmp_path / folder, settings, eval_strategy=evaluation)
        callbacks = [OptgraphCallback(trainer), ChangingModes()]
        for callback in {"none": callbacks[:1], "first": callbacks[::-1]}.get(hooks, callbacks):
            trainer.add_callback(callback)
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    whole = ours("whole")
    for step in (3, 6):
        saved = opened(tmp_path / f"whole/checkpoint-{step}")
        torch.testing.assert_close(saved.state_dict(), weights[step])
    expected = recording.average.state_dict() if decay else weights[6]
    torch.testing.assert_close(whole.model.state_dict(), expected)
    if hooks == "none":
        last = tmp_path / "whole/checkpoint-6" / ("ema/model" if decay else "")
        assert_models_equal(whole.model, opened(last))
    else:
        found = logged(whole, "eval_second_loss")[-1]
        assert found == pytest.approx(loss_of(whole.model, tmp_path), 1e-6)
    assert_models_equal(ours("resumed", str(tmp_path / "whole/checkpoint-3")).model, whole.model)


def test_a_schedule_free_run_may_be_saved_just_before_its_step(tmp_path):
    class Saving(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            trainer.save_model(tmp_path / "early")

    trainer = with_callback(tiny_gpt(), tmp_path, (AdamWScheduleFree, SETTINGS), max_steps=4)
    trainer.add_callback(Saving())
    trainer.train()
    found, expected = opened(tmp_path / "early"), opened(tmp_path / "checkpoint-3")
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


@pytest.mark.parametrize("settings", [SETTINGS, OURS])
def test_evaluating_does_not_move_a_schedule_free_runs_best_model(tmp_path, settings):
    class Unscored(TrainerCallback):
        def on_step_end(self, args, state, control, **given):
            control.should_evaluate = control.should_save = state.global_step == 3

    best = {"metric_for_best_model": "first_loss", "load_best_model_at_end": True}
    trainer = with_callback(
        tiny_gpt(), tmp_path, (AdamWScheduleFree, settings), eval_strategy="steps", **best
    )
    trainer.add_callback(Unscored())
    trainer.train()
    assert trainer.evaluate()["eval_first_loss"] == trainer.state.best_metric


def test_the_rate_is_read_only_when_the_trainer_logs(tmp_path, monkeypatch):
    manifest = {"optimizer": {"kind": "sgd", "lr": 0.1}}
    manifest |= {"schedule": {"kind": "linear", "total_steps": 10}}
    read, model = watch_reports(monkeypatch), tiny_gpt()
    trainer = with_callback(model, tmp_path, Optimizer(model, manifest), logging_steps=3)
    trainer.train()
    assert read == {3, 6} and logged(trainer, "learning_rate") == pytest.approx([0.08, 0.05])


def test_a_manifests_schedule_is_the_only_one_and_is_logged(tmp_path):
    schedule = {"kind": "linear", "warmup_steps": 2, "total_steps": 6}
    manifest = {"optimizer": {"kind": "adamw", "weight_decay": 0, **SETTINGS}, "schedule": schedule}
    theirs = (torch.optim.AdamW, SETTINGS)
    (stock := made(tiny_gpt(), tmp_path / "stock", theirs, warmup_steps=2, weight_decay=0)).train()
    for resume in (None, str(tmp_path / "checkpoint-3")):
        trainer = with_callback(model := tiny_gpt(), tmp_path, Optimizer(model, manifest))
        trainer.train(resume_from_checkpoint=resume)
        assert logged(trainer, "learning_rate") == pytest.approx(
            [0, 5e-3, 0.01, 75e-4, 5e-3, 25e-4]
        )
        torch.testing.assert_close(model.state_dict(), stock.model.state_dict())
    with pytest.raises(OptgraphError, match="would multiply it again"):
        made(model, tmp_path, Optimizer(model, manifest)).train()


@pytest.mark.parametrize("key", ["warmup_steps", "warmup_ratio", "lr_scheduler_type"])
def test_a_schedule_that_the_user_chose_is_not_dropped_for_the_manifests(tmp_path, key):
    manifest = {"optimizer": "sgd", "schedule": {"kind": "linear", "total_steps": 6}}
    trainer = with_callback(model := tiny_gpt(), tmp_path, Optimizer(model, manifest))
    setattr(trainer.args, key, "cosine" if key == "lr_scheduler_type" else 0.5)
    with pytest.raises(OptgraphError, match=f"the trainer {key}=.*drop one"):
        trainer.train()


@pytest.mark.parametrize("clip", [{"norm": 0.5}, {"value": 1e3}])
def test_the_norm_is_logged_when_the_optimizer_clips(tmp_path, clip):
    theirs = (torch.optim.SGD, {"lr": 0.1})
    limit = clip.get("norm", 1e3)
    (stock := made(tiny_gpt(), tmp_path, theirs, max_grad_norm=limit, weight_decay=0)).train()
    manifest = {"optimizer": {"kind": "sgd", "lr": 0.1}, "clip": clip}
    (trainer := with_callback(model := tiny_gpt(), tmp_path, Optimizer(model, manifest))).train()
    assert len(logged(stock, "grad_norm")) == 6
    assert logged(trainer, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), 1e-4)


@pytest.mark.parametrize(
    ("more", "move"),
    [({"clip": {"value": 0.5}, "skip_nonfinite": False}, -0.5), ({"skip_nonfinite": "tensor"}, 0)],
)
def test_an_infinite_gradient_reaches_the_optimizer_as_it_is(tmp_path, more, move):
    optimizer = Optimizer(model := tiny_gpt(), {"optimizer": {"kind": "sgd", "lr": 1}} | more)
    (bias := model.transformer.ln_f.bias).register_hook(lambda grad: grad.abs() + torch.inf)
    with_callback(model, tmp_path, optimizer, max_steps=1, max_grad_norm=int(bool(move))).train()
    assert all(p.isfinite().all() for p in model.parameters())
    assert bias.tolist() == [move] * 16 and not model.lm_head.weight.equal(
        tiny_gpt().lm_head.weight
    )


@pytest.mark.parametrize("make", [lambda x: AdamW(x.parameters()), lambda x: Optimizer(x, SGD)])
@pytest.mark.parametrize(("run", "bias"), [(made, "none"), (with_callback, "all")])
def test_adapters_that_come_after_the_optimizer_are_refused(tmp_path, make, run, bias):
    optimizer = make(model := tiny_gpt())
    with pytest.raises(OptgraphError, match="got adapters .*after that"):
        run(lora(model, bias=bias), tmp_path, optimizer).train()


def test_an_optimizer_may_train_a_part_of_the_model(tmp_path):
    (model := tiny_gpt()).transformer.h[0].attn.requires_grad_(False)
    with_callback(model, tmp_path, AdamW(model.transformer.h.parameters()), max_steps=1).train()
    assert model.transformer.h[0].ln_2.bias.any() and not model.transformer.ln_f.bias.any()


def test_a_second_model_with_adapters_need_not_be_trained(tmp_path):
    model, config = tiny_gpt(), peft.LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True)
    policy = peft.inject_adapter_in_model(config, model.transformer.h[0].mlp)
    model.reference = peft.inject_adapter_in_model(config, tiny_gpt().transformer.h[0].mlp)
    with_callback(model, tmp_path, AdamW(policy.parameters()), max_steps=1).train()
    assert policy.c_fc.lora_B["default"].weight.any()


def test_another_optimizer_is_refused(tmp_path):
    with pytest.raises(OptgraphError, match="optgraph.torch, not SGD"):
        with_callback(tiny_gpt(), tmp_path, (torch.optim.SGD, {})).train()


def test_the_callback_drives_a_step_in_backward_and_refuses_the_trainers_clip(tmp_path):
    def trainer(in_backward, **options):
        settings = SETTINGS | {"ema_decay": 0.5, "in_backward": in_backward}
        # An epoch ends part-way through a step's micro-batches.
        options |= {"gradient_accumulation_steps": 5, "warmup_steps": 2, "eval_strategy": "steps"}
        return with_callback(tiny_gpt(), tmp_path, (AdamW, settings), **options)

    (early := trainer(True, max_grad_norm=0)).train()
    (ordinary := trainer(False, max_grad_norm=0)).train()
    assert early.optimizer.optimizer.in_backward and not logged(early, "grad_norm")
    assert_models_equal(early.model, ordinary.model)
    with pytest.raises(OptgraphError, match="max_grad_norm=1 would find no gradients"):
        trainer(True).train()
    with pytest.raises(OptgraphError, match="gradient is freed.*optgraph's callback"):
        made(
            tiny_gpt(), tmp_path, (AdamW, {"in_backward": True}), gradient_accumulation_steps=1
        ).train()


def test_a_rate_or_a_decay_in_the_wrong_place_gives_a_warning(tmp_path, recwarn):
    def ours(settings, **options):
        recwarn.clear()
        with_callback(tiny_gpt(), tmp_path, (AdamW, settings), max_steps=1, **options).train()
        return [str(x.message) for x in recwarn if x.category is OptgraphWarning]

    assert not ours({"lr": 2e-5, "weight_decay": 0.1}, learning_rate=2e-5)
    rate, decay = ours({"weight_decay": 0.3}, learning_rate=2e-5)
    assert "2e-05 is ignored, and the optimizer's own is 0.001" in rate
    assert "0.3 is ignored, since the trainer replaces it by 0.1" in decay
