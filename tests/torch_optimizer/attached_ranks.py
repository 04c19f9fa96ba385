"""Run on two ranks: `attach` under DDP and under FSDP2, beside the trainer's own AdamW."""

import sys
from pathlib import Path

import pytest
import torch

from optgraph import OptgraphError
from optgraph.torch.transformers import attach
from tests.torch_optimizer.accelerated import sharding_accelerator
from tests.torch_optimizer.architectures import LANGUAGE_MODELS, names_under
from tests.torch_optimizer.test_attach import CHOSEN, WithOwnGroups, logged, trainer_of

LLAMA = LANGUAGE_MODELS["llama"]


def trained(folder, saving, *choice, resume=None, **settings):
    """Returns a trainer that has trained, and its model's whole tensors."""
    options = CHOSEN | {"save_strategy": "steps", "save_steps": 2, "max_grad_norm": 0.5}
    trainer = trainer_of(folder, LLAMA.model(), **options)
    if saving:
        order_of_rows = trainer.accelerator.dataloader_config
        trainer.accelerator, trainer.is_fsdp_enabled = sharding_accelerator(saving), True
        trainer.accelerator.dataloader_config = order_of_rows
    if choice:
        attach(trainer, *choice, **settings)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    tensors = trainer.model.state_dict()
    return trainer, {name: x.full_tensor() if saving else x for name, x in tensors.items()}


def check(folder, saving):
    """Returns the average of a run with Muon. `saving` is FSDP2's kind of checkpoint, if any."""
    stock, expected = trained(folder / "stock", saving)
    ours, found = trained(folder / "ours", saving, "adamw")
    torch.testing.assert_close(found, expected)
    assert logged(ours, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), 1e-4)
    _, resumed = trained(folder / "again", saving, "adamw", resume=folder / "ours/checkpoint-2")
    torch.testing.assert_close(resumed, found, rtol=0, atol=0)

    muon, average = trained(folder / "muon", saving, "muon", ema_decay=0.5)
    assert names_under(muon.optimizer.param_groups, None) == LLAMA.hidden_names(LLAMA.model())
    saved = type(LLAMA.model()).from_pretrained(folder / "muon/checkpoint-4/ema/model")
    torch.testing.assert_close(saved.state_dict(), average, rtol=0, atol=0)
    manifest = {"optimizer": "muon"}
    _, found = trained(folder / "manifest", saving, manifest, ema_decay=0.5)
    torch.testing.assert_close(found, average, rtol=0, atol=0)
    for name, choice in (("muon", "muon"), ("manifest", manifest)):
        checkpoint = folder / name / "checkpoint-2"
        _, resumed = trained(folder / "again", saving, choice, ema_decay=0.5, resume=checkpoint)
        torch.testing.assert_close(resumed, average, rtol=0, atol=0)
    print("agreed", saving, flush=True)
    return average


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    replicated = check(folder / "ddp", None)
    attach(trainer := trainer_of(folder, kind=WithOwnGroups), max_grad_norm=1.0)
    with pytest.raises(OptgraphError, match="differ between ranks"):
        trainer.train()
    for saving in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        torch.testing.assert_close(check(folder / saving, saving), replicated, rtol=0, atol=1e-4)
    torch.distributed.destroy_process_group()
