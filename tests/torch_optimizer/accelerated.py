"""Run by torchrun on two ranks: accelerate's FSDP2, with our optimizer and with torch's."""

import gc
import sys
import weakref
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState

import optgraph.torch
from optgraph.torch.transformers import OptgraphCallback
from tests.torch_optimizer.models import Average, tiny_gpt

ROWS = torch.randint(32, (6, 2, 2, 8), generator=torch.Generator().manual_seed(0))


def sharding_accelerator(saving):
    """accelerate chooses FSDP only for accelerators, though all of it runs on gloo."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type=saving,
    )
    accelerator = Accelerator(cpu=True)
    for state in (PartialState(), AcceleratorState()):
        state.distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = plugin
    return accelerator


def run(is_ours, folder, saving, first=0):
    accelerator, model = sharding_accelerator(saving), tiny_gpt().eval()
    library = optgraph.torch if is_ours else torch.optim
    options = {"max_grad_norm": 0.5, "ema_decay": 0.5} if is_ours else {}
    optimizer = own = library.AdamW(model.parameters(), 0.01, eps=1e-4, **options)
    unsharded = weakref.ref(model.transformer.wpe.weight)
    model, optimizer = accelerator.prepare(model, optimizer)
    gc.collect()
    assert unsharded() is None
    if first:
        accelerator.load_state(folder / saving)
    by_hand = Average(model, 0.5)
    for step in range(first, 6):
        if is_ours and step == 3 and not first:
            accelerator.save_state(folder / saving)
        rows = ROWS[step, accelerator.process_index]
        accelerator.backward(model(input_ids=rows, labels=rows).loss)
        if not is_ours:
            assert accelerator.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
        by_hand.update()

    weights = {name: x.full_tensor() for name, x in model.state_dict().items()}
    if not is_ours:
        return weights, {name: x.full_tensor() for name, x in by_hand.state_dict().items()}
    assert all(state["exp_avg"].to_local().numel() < p.numel() for p, state in own.state.items())
    with own.ema.applied():
        averaged = accelerator.get_state_dict(model)
        if accelerator.is_main_process:
            tiny_gpt().save_pretrained(folder / "average", state_dict=averaged)
    accelerator.wait_for_everyone()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "average")
    loaded = {name: x.clone() for name, x in loaded.state_dict().items()}
    accelerator.wait_for_everyone()
    return weights, loaded


def run_trainer(folder, saving, resume=None):
    """Returns the average of the last checkpoint."""
    rows = [{"input_ids": row, "labels": row} for row in ROWS.flatten(0, 2)]
    options = {"lr": 0.01, "max_grad_norm": 0.5, "ema_decay": 0.5}
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, use_cpu=True, per_device_train_batch_size=2
    )
    trainer = transformers.Trainer(
        tiny_gpt(),
        arguments,
        train_dataset=rows,
        optimizer_cls_and_kwargs=(optgraph.torch.AdamW, options),
    )
    trainer.accelerator, trainer.is_fsdp_enabled = sharding_accelerator(saving), True
    trainer.add_callback(OptgraphCallback(trainer))
    trainer.train(resume_from_checkpoint=resume)
    assert all(hasattr(p, "to_local") for p in trainer.optimizer.state)
    trainer.accelerator.wait_for_everyone()
    average = transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint-4/ema/model")
    batch = ROWS[0].flatten(0, 1)
    found = trainer.predict(rows[:4]).predictions
    torch.testing.assert_close(torch.from_numpy(found), average(input_ids=batch).logits)
    return average.state_dict()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    expected = run(False, folder, "SHARDED_STATE_DICT")
    for saving in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        whole, resumed = run(True, folder, saving), run(True, folder, saving, first=3)
        torch.testing.assert_close(whole, expected)
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
        whole = run_trainer(first := folder / f"first-{saving}", saving)
        resumed = run_trainer(folder / f"second-{saving}", saving, str(first / "checkpoint-2"))
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
        print("agreed", saving, flush=True)
    torch.distributed.destroy_process_group()
