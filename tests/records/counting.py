"""A state whose steps can be counted in its weights. It needs no torch, which is slow to import."""

import numpy as np

from tests.support import compiled

# Each step lowers every weight by 1, so a torn state shows.
COUNTING = {"parameters": {"{a,b,c}": [1 << 18]}, "optimizer": {"kind": "sgd", "lr": 1}, "ema": {}}
ONES = dict.fromkeys("abc", np.ones(1 << 18, "f"))


def counting(backend="tvm"):
    return compiled(COUNTING).bind({n: np.zeros(1 << 18, "f") for n in "abc"}, backend=backend)


def assert_whole(state):
    assert all((p == -state.step_count).all() for p in state.params.values())
