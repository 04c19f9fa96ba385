"""Run on two ranks: `attach` under DeepSpeed ZeRO, beside the trainer's own AdamW."""

import os
import sys

os.environ |= {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}

import deepspeed
import pytest
import torch

from optgraph import OptgraphError
from optgraph.torch.transformers import attach
from tests.torch_optimizer.test_attach import CHOSEN, trainer_of

ZERO = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
ZERO |= {"zero_optimization": {"stage": 2}}


def trained(*choice, **settings):
    trainer = trainer_of(
        sys.argv[1], **CHOSEN, max_grad_norm=0.1, deepspeed=ZERO, use_cpu=False, ddp_backend="gloo"
    )
    assert trainer.is_deepspeed_enabled
    if choice:
        attach(trainer, *choice, **settings)
    trainer.train()
    assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"
    return trainer.model.state_dict()


if __name__ == "__main__":
    # DeepSpeed would compile a faster all-reduce, which takes a minute.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    torch.testing.assert_close(trained("adamw"), trained())
    with pytest.raises(OptgraphError, match="DeepSpeed clips by itself"):
        trained("adamw", max_grad_norm=0)
    with pytest.raises(OptgraphError, match="cannot save an average under DeepSpeed"):
        trained("adamw", ema_decay=0.5)
    print("agreed", flush=True)
    torch.distributed.destroy_process_group()
