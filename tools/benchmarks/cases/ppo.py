"""Times clip + Adam, and a whole iteration, on the small networks of a PPO agent."""

import torch
from torch import nn

import optgraph.torch
from tools.benchmarks.cells import times
from tools.benchmarks.in_torch import RATE

OBSERVATIONS, WIDTH, ACTIONS, BATCH = 17, 64, 6, 64
MAX_NORM = 0.5
RATIO_CLIP = 0.2


def mlp(outputs):
    hidden = nn.Linear(OBSERVATIONS, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


class Agent(nn.Module):
    """A Gaussian policy and a critic, with one batch of experience. It has 13 parameters."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.actor, self.critic = mlp(ACTIONS), mlp(1)
        self.log_std = nn.Parameter(torch.zeros(ACTIONS))
        self.seen, self.actions = torch.randn(BATCH, OBSERVATIONS), torch.randn(BATCH, ACTIONS)
        self.advantages, self.returns = torch.randn(2, BATCH)
        self.old_log_probabilities = self.log_probabilities().detach()

    def log_probabilities(self):
        policy = torch.distributions.Normal(self.actor(self.seen), self.log_std.exp(), False)
        return policy.log_prob(self.actions).sum(1)

    def loss(self):
        ratio = (self.log_probabilities() - self.old_log_probabilities).exp()
        clipped = ratio.clamp(1 - RATIO_CLIP, 1 + RATIO_CLIP)
        gain = torch.min(ratio * self.advantages, clipped * self.advantages).mean()
        return 0.5 * (self.critic(self.seen)[:, 0] - self.returns).square().mean() - gain


class Loop:
    """One agent's training, with our optimizer or with torch's fused one."""

    def __init__(self, is_ours):
        self.agent = Agent()
        self.weights = list(self.agent.parameters())
        if is_ours:
            self.optimizer = optgraph.torch.Adam(self.weights, RATE, max_grad_norm=MAX_NORM)
            self.step = self.optimizer.step
        else:
            self.optimizer = torch.optim.Adam(self.weights, RATE, fused=True)
            self.step = self.clip_and_step
        self.zero_grad = self.optimizer.zero_grad

    def clip_and_step(self):
        nn.utils.clip_grad_norm_(self.weights, MAX_NORM, foreach=True)
        self.optimizer.step()

    def iterate(self):
        self.zero_grad()
        self.agent.loss().backward()
        self.step()

    def iterate_until_step(self):
        """A whole iteration comes first, so that the caches are as they are in a loop."""
        self.iterate()
        self.zero_grad()
        self.agent.loss().backward()


def measure(run):
    loops = {"ours": Loop(is_ours=True), "torch": Loop(is_ours=False)}
    parts = {
        "Clip + Adam": ("step", "iterate_until_step"),
        "`zero_grad()`": ("zero_grad", "iterate"),
        "The whole iteration": ("iterate", "iterate"),
    }
    for label, methods in parts.items():
        timed, before = (
            {name: getattr(x, method) for name, x in loops.items()} for method in methods
        )
        ours, peer = (1000 * x for x in run.medians(timed, 2, before).values())
        yield "ppo", label, f"{ours:.1f}", f"{peer:.1f}", times(peer / ours)
