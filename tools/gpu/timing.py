"""Times the loops of loops.py on a card, in interleaved rounds."""

import gc
import math
import random
import statistics
import time
from typing import NamedTuple

import torch
from loops import RATE, Decoder


class Times(NamedTuple):
    """In milliseconds."""

    # From the end of backward's last kernel to the end of the step's.
    step: float
    # Until `step()` returns. In a race in backward, from the start of backward.
    host: float
    iteration: float


class Loop:
    """One model and one optimizer, which train on random tokens."""

    def __init__(self, shape, race, make_optimizer):
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = Decoder(shape).to(race.dtype)
        self.is_in_backward = race.is_in_backward
        self.shape, self.optimizer, self.steps = shape, make_optimizer(self.model), 0

    def iterate(self):
        """Train for one iteration, and return its times. The rate changes, as under a scheduler."""
        tokens = torch.randint(self.shape.vocabulary, self.shape.tokens, device="cuda")
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.steps += 1
        torch.cuda.synchronize()
        start = time.perf_counter()
        for group in self.optimizer.param_groups:
            group["lr"] = RATE * self.steps / 100
        with torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_bf16_supported()):
            loss = self.model(tokens)
        backward_began = time.perf_counter()
        loss.backward()
        before.record()
        called = backward_began if self.is_in_backward else time.perf_counter()
        self.optimizer.step()
        returned = time.perf_counter()
        after.record()
        self.model.zero_grad()
        torch.cuda.synchronize()
        end = time.perf_counter()
        assert math.isfinite(loss.item()), "the loss is not finite"
        return Times(before.elapsed_time(after), 1000 * (returned - called), 1000 * (end - start))

    def bytes_moved(self, gradient_reads):
        """The bytes of a step that reads and writes each weight and all its state once."""
        weights = sum(p.nbytes for p in self.model.parameters())
        held = (x for state in self.optimizer.state.values() for x in state.values())
        return (2 + gradient_reads) * weights + 2 * sum(x.nbytes for x in held)


def run_race(race, shape, warm_up_rounds, rounds):
    """Our median times, torch's, and the bytes that our step moves if they count."""
    gc.collect()  # the last race's models
    loops = [Loop(shape, race, make) for make in (race.ours, race.theirs)]
    samples, shuffler = {loop: [] for loop in loops}, random.Random(0)
    for _ in range(warm_up_rounds + rounds):
        for loop in shuffler.sample(loops, 2):
            samples[loop].append(loop.iterate())
    ours, theirs = (
        Times(*map(statistics.median, zip(*samples[loop][warm_up_rounds:], strict=True)))
        for loop in loops
    )
    return ours, theirs, race.gradient_reads and loops[0].bytes_moved(race.gradient_reads)


def copy_bandwidth(length, rounds):
    """The bytes that a device-to-device copy reads and writes in a millisecond."""
    source = torch.randint(256, (length,), dtype=torch.uint8, device="cuda")
    target, times = torch.empty_like(source), []
    for _ in range(rounds):
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first copy keeps the card busy while the host asks for the second.
        target.copy_(source)
        before.record()
        target.copy_(source)
        after.record()
        torch.cuda.synchronize()
        times.append(before.elapsed_time(after))
    return 2 * length / statistics.median(times)
