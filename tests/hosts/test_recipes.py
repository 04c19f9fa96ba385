"""The recipes of docs/guides/hosts.md, each beside the same run with the host's own optimizer."""

import ast
import contextlib
import importlib
import re
import shlex

import datasets
import diffusers
import peft
import pytest
import sentence_transformers as st
import torch
import transformers
import trl
from accelerate import Accelerator
from diffusers.training_utils import EMAModel
from sentence_transformers.sentence_transformer import losses
from stable_baselines3 import PPO

import optgraph.torch
from optgraph import OptgraphError
from optgraph.torch.transformers import attach
from tests.support import ROOT, run_page
from tests.torch_optimizer.architectures import names_under
from tests.torch_optimizer.models import Average, assert_models_equal

PAGE = ROOT / "docs/guides/hosts.md"
# A larger eps keeps rounding from deciding the steps of weights whose true gradient is 0.
ARGUMENTS = {"learning_rate": 0.01, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "weight_decay": 0.1}
ARGUMENTS |= {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "max_grad_norm": 0.02}
ARGUMENTS |= {"per_device_train_batch_size": 2, "bf16": False, "use_cpu": True, "report_to": []}
ANSWERS = ["blue", "red", "the sky", "red sky", "is blue", "is red"]


@pytest.fixture(scope="module")
def page_folder(tmp_path_factory):
    """The folder in which the page has run. It has the page's tiny models."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("page")):
        torch.manual_seed(0)
        run_page(PAGE)
    return folder


@pytest.fixture(autouse=True)
def in_page_folder(page_folder, monkeypatch):
    monkeypatch.chdir(page_folder)


def sft(folder):
    rows = datasets.Dataset.from_dict({"text": [f"the sky is {x}" for x in ANSWERS]})
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    arguments = trl.SFTConfig(folder, **ARGUMENTS)
    return trl.SFTTrainer("llama", args=arguments, train_dataset=rows, peft_config=lora)


def dpo(folder):
    answers = {"chosen": [f" {x} " for x in ANSWERS], "rejected": [f" {x} " for x in ANSWERS[::-1]]}
    rows = datasets.Dataset.from_dict({"prompt": ["the sky is"] * 6, **answers})
    return trl.DPOTrainer("llama", args=trl.DPOConfig(folder, **ARGUMENTS), train_dataset=rows)


def embedder(folder, has_weights=False):
    model, pairs = st.SentenceTransformer("bert"), {"first": ANSWERS, "second": ANSWERS[::-1]}
    loss = losses.MultipleNegativesRankingLoss(model)
    if has_weights:
        loss, pairs["label"] = losses.SoftmaxLoss(model, 16, num_labels=2), [0, 1] * 3
    rates = {"learning_rate_mapping": {"word_embeddings": 0.03}}
    arguments = st.SentenceTransformerTrainingArguments(folder, **ARGUMENTS, **rates)
    rows = datasets.Dataset.from_dict(pairs)
    return st.SentenceTransformerTrainer(model, arguments, train_dataset=rows, loss=loss)


def classifier(folder):
    return embedder(folder, has_weights=True)


def trained(make, folder, *choice, resume=None, **settings):
    transformers.set_seed(0)
    trainer = make(str(folder))
    if choice:
        attach(trainer, *choice, **settings)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@pytest.mark.parametrize("make", [sft, dpo, embedder, classifier])
def test_a_subclass_of_trainer_matches_its_own_adamw(tmp_path, make):
    stock, ours = trained(make, tmp_path / "stock"), trained(make, tmp_path / "ours", "adamw")
    assert type(ours.optimizer.optimizer) is optgraph.torch.AdamW
    for own, theirs in zip(ours.optimizer.param_groups, stock.optimizer.param_groups, strict=True):
        assert own["initial_lr"] == theirs["initial_lr"]
        torch.testing.assert_close(own["params"], theirs["params"])
    assert max(logged(stock, "grad_norm")) > ARGUMENTS["max_grad_norm"]
    assert logged(ours, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), 1e-3)
    # The step has the clip, and so a norm, unless the loss has weights.
    assert (ours.optimizer.optimizer.report.grad_norm is None) == (make is classifier)


def opened(make, folder):
    if make is sft:
        base = transformers.AutoModelForCausalLM.from_pretrained("llama")
        return peft.PeftModel.from_pretrained(base, folder)
    if make is dpo:
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
    return st.SentenceTransformer(str(folder))


# A LoRA has no tensor for AdamW.
@pytest.mark.filterwarnings("ignore:TrainingArguments' adam_.* is ignored")
@pytest.mark.parametrize(("make", "hidden"), [(sft, 14), (dpo, 7), (embedder, 6)])
def test_muon_with_an_ema_resumes_exactly_and_saves_the_average(tmp_path, make, hidden):
    whole = trained(make, tmp_path / "whole", "muon", ema_decay=0.5)
    names = names_under(whole.optimizer.param_groups, None)
    assert len(names) == hidden and all(re.search(r"\.layers?\.0\.", name) for name in names)
    whole.save_model(str(tmp_path / "final"))
    average = opened(make, tmp_path / "final")
    assert_models_equal(average, opened(make, tmp_path / "whole/checkpoint-4/ema/model"))
    with pytest.raises(AssertionError):
        assert_models_equal(average, opened(make, tmp_path / "whole/checkpoint-4"))
    checkpoint = str(tmp_path / "whole/checkpoint-2")
    resumed = trained(make, tmp_path / "resumed", "muon", ema_decay=0.5, resume=checkpoint)
    assert_models_equal(resumed.model, average)


def test_a_losss_weights_go_to_adamw_and_rule_out_a_manifest(tmp_path):
    trainer = trained(classifier, tmp_path, "muon", ema_decay=0.5)
    weight = trainer.loss.classifier.weight
    (group,) = (x for x in trainer.optimizer.param_groups if id(weight) in map(id, x["params"]))
    assert group["kind"] == "adamw" and trainer.optimizer.state[weight]["exp_avg"].any()
    with pytest.raises(OptgraphError, match="outside its model"):
        trained(classifier, tmp_path, {"optimizer": "muon"})


def block_with(text, language="python"):
    """The page's one block of code that has this text."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    (found,) = (block for block in blocks if text in block)
    return found


def test_the_diffusers_loop_saves_what_adamw_and_emamodel_give():
    batches = [(torch.randn(2, 4, 8, 8), torch.randn(2, 3, 16)) for _ in range(6)]
    # The clip must act, and rounding must not decide a step.
    recipe = block_with("save_lora_weights").replace("1e-3}", '1e-2, "eps": 1e-6}')
    page = {"diffusers": diffusers, "peft": peft, "optgraph": optgraph, "torch": torch}
    torch.manual_seed(0)
    exec(recipe.replace('"norm": 1.0', '"norm": 1e-3'), page | {"batches": batches})

    torch.manual_seed(0)
    pipeline = diffusers.DiffusionPipeline.from_pretrained("base")
    unet = pipeline.unet.requires_grad_(False)
    unet.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v"]))
    adapters = [p for p in unet.parameters() if p.requires_grad]
    optimizer, average = torch.optim.AdamW(adapters, 1e-2, eps=1e-6), EMAModel(adapters)
    for latents, text in batches:
        noise, steps = torch.randn_like(latents), torch.randint(1000, (2,))
        predicted = unet(pipeline.scheduler.add_noise(latents, noise, steps), steps, text).sample
        torch.nn.functional.mse_loss(predicted, noise).backward()
        assert torch.nn.utils.clip_grad_norm_(adapters, 1e-3) > 1e-3
        optimizer.step()
        optimizer.zero_grad()
        average.step(adapters)
    average.copy_to(adapters)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()

    tuned, base = map(diffusers.DiffusionPipeline.from_pretrained, ("tuned", "base"))
    torch.testing.assert_close(tuned.unet.state_dict(), unet.state_dict())
    assert (
        max(x.dist(y) for x, y in zip(unet.parameters(), base.unet.parameters(), strict=True))
        > 0.01
    )
    drawing = {"prompt_embeds": batches[0][1], "guidance_scale": 1, "output_type": "pt"}
    assert tuned(**drawing, num_inference_steps=2).images.isfinite().all()


def test_ppo_follows_its_own_adam_across_a_save_and_ships_an_average(tmp_path):
    def learned(**policy):
        agent = PPO(
            "MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=2, seed=0, policy_kwargs=policy
        )
        agent.learn(64).save(tmp_path / "agent")
        return PPO.load(tmp_path / "agent", agent.get_env()).learn(64).policy

    stock = learned()
    settings = {"eps": 1e-5, "ema_decay": 0.5}
    ours = learned(optimizer_class=optgraph.torch.Adam, optimizer_kwargs=settings)
    assert ours.optimizer.state[ours.action_net.weight]["step"] == 4
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    with ours.optimizer.ema.applied():
        ours.save(tmp_path / "policy")
        assert_models_equal(shipped := type(ours).load(tmp_path / "policy"), ours)
    assert not shipped.action_net.weight.equal(ours.action_net.weight)


def test_a_script_that_takes_a_dotted_name_and_literals(tmp_path):
    words = shlex.split(block_with("--optimizer_type", "text"))
    module, _, name = words[words.index("--optimizer_type") + 1].rpartition(".")
    pairs = (word.split("=") for word in words[words.index("--optimizer_args") + 1 :])
    ours = (
        getattr(importlib.import_module(module), name),
        {k: ast.literal_eval(x) for k, x in pairs},
    )

    def run(kind, settings, clip=0, steps=range(4)):
        torch.manual_seed(0)
        accelerator = Accelerator(cpu=True)
        network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1))
        groups = [
            {"params": network[0].parameters(), "lr": 2e-3},
            {"params": network[1].parameters()},
        ]
        optimizer = kind(groups, lr=1e-3, **settings)
        scheduler = transformers.get_scheduler("cosine", optimizer, 1, 4)
        network, optimizer, scheduler = accelerator.prepare(network, optimizer, scheduler)
        if steps[0]:
            accelerator.load_state(tmp_path)
        average = Average(network, 0.99)
        for step in steps:
            if step == 2:
                accelerator.save_state(tmp_path)
            rows = torch.randn(8, 64, generator=torch.Generator().manual_seed(step))
            accelerator.backward(network(rows).square().sum())
            if clip:
                accelerator.clip_grad_norm_(network.parameters(), clip)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            average.update()
        return network, optimizer, average

    stock, _, _ = run(torch.optim.AdamW, {"betas": (0.9, 0.99)}, clip=1.0)
    network, optimizer, average = run(*ours)
    assert "exp_avg.codes" in optimizer.state[network[0].weight]
    torch.testing.assert_close(network.state_dict(), stock.state_dict(), rtol=0, atol=5e-4)
    assert_models_equal(run(*ours, steps=range(2, 4))[0], network)
    with optimizer.optimizer.ema.applied():
        torch.testing.assert_close(network.state_dict(), average.state_dict())
