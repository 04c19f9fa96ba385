import itertools

import torch
from torch import nn

from optgraph.runtime.report import deferred
from optgraph.torch.stepping.binding import Binding
from optgraph.torch.stepping.step import StepRunner
from tests.support import assert_close

WRAPPERS = {
    "plain": lambda model: model,
    "compiled": torch.compile,
    "parallel": nn.DataParallel,
    "both": lambda model: torch.compile(nn.DataParallel(model)),
}


def network(dtype=torch.float32):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(2, 4, 2, bias=False),
        nn.BatchNorm2d(4),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(16, 16),
    ]
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(16, 16))
    model[6].weight = model[4].weight
    return model.to(dtype)


def loss_of(model, step):
    x = torch.randn(8, 2, 3, 3, generator=torch.Generator().manual_seed(step))
    return (model(x.to(model[0].weight.dtype)).float() - x.flatten(1)[:, :16]).square().mean()


def run(model, optimizer, steps, scheduler=None, clip=None):
    for step in steps:
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        loss_of(model, step).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()


def assert_models_close(a, b):
    for (name, x), y in zip(a.named_parameters(), b.parameters(), strict=True):
        assert_close(x.detach(), y.detach(), name)


def assert_models_equal(a, b):
    assert all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


def tiny_gpt():
    import transformers  # slow, and most tests have no need of it

    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 32, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


class Average:
    """An EMA of a model's parameters in plain torch."""

    def __init__(self, model, decay):
        self.model, self.decay, self.values = model, decay, {}

    def update(self):
        for name, p in self.model.named_parameters(remove_duplicate=False):
            new = p.detach().clone()
            self.values[name] = self.values.get(name, new).lerp(new, 1 - self.decay)

    def state_dict(self):
        return dict(self.model.state_dict()) | self.values


def watch_reports(monkeypatch):
    """Gives the numbers of the steps whose reports are read, each of which would wait for a GPU."""
    read, numbers, step = set(), itertools.count(1), Binding.step

    def watched(*arguments):
        report, number = step(*arguments), next(numbers)
        return deferred(lambda: read.add(number) or report)

    monkeypatch.setattr(Binding, "step", watched)
    # As on a GPU, no step is a replay of the last.
    monkeypatch.setattr(StepRunner, "_replay", lambda *arguments: False)
    return read
