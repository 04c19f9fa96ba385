"""Each tensor's norms in the log of transformers' `Trainer`."""

import pytest
from transformers import TrainerCallback

from optgraph.torch.transformers import attach
from tests.torch_optimizer.test_attach import logged, trainer_of


@pytest.mark.slow
def test_loggers_get_the_norms_and_the_console_does_not(tmp_path, capsys):
    entries = {}

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **given):
            entries.setdefault(state.global_step, {}).update(logs)

    attach(trainer := trainer_of(tmp_path, logging_steps=2), norms=True)
    trainer.add_callback(Logger())
    trainer.train()
    assert list(entries) == [2, 4]
    parameters = dict(trainer.model.named_parameters())
    for name, parameter in parameters.items():
        assert entries[4][f"param_norm/{name}"] == pytest.approx(parameter.norm().item(), 1e-5)
    total = sum(entries[4][f"grad_norm/{name}"] ** 2 for name in parameters) ** 0.5
    assert logged(trainer, "grad_norm")[-1] == pytest.approx(total, 1e-5)
    assert "_norm/" not in capsys.readouterr().out
