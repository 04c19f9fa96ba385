"""`split_rows`: each piece of a fused weight is stepped as if it were a tensor of its own."""

import numpy as np
import pytest

from optgraph import OptgraphError, OptgraphWarning, custom
from tests.support import (
    assert_close,
    assert_identical,
    compiled,
    contents,
    random_grads,
    random_params,
)

pytestmark = pytest.mark.slow_on_cuda


@custom.rule(matrix="wide")
def by_long_axis(
    param, grad, m=custom.state(holds="mean"), v=custom.state((1, "columns")), lr=0.1, beta=0.9
):
    m = custom.moving_average(m, grad, beta)
    x = custom.orthogonalize(m, steps=2)
    v = custom.moving_average(v, custom.mean(x * x, axis=0), beta)
    return {"param": param - lr * x / custom.sqrt(v) / custom.norm(grad), "m": m, "v": v}


@pytest.mark.parametrize(
    ("optimizer", "split", "rows"),
    [
        pytest.param({"kind": "muon", "lr": 0.1}, 3, [8, 8, 8], marks=pytest.mark.slow),
        ({"kind": by_long_axis}, [17, 6, 1], [17, 6, 1]),
        pytest.param(
            {"kind": "soap", "lr": 0.1, "precondition_frequency": 2},
            2,
            [12, 12],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["muon", "a user's", "soap"],
)
def test_pieces_step_as_tensors_do(backend, optimizer, split, rows):
    def program_of(shapes, **more):
        parameters = {name: {"shape": x, "dtype": "float64"} for name, x in shapes.items()}
        return compiled({"parameters": parameters, "optimizer": optimizer, **more})

    def cut(arrays):
        pieces = np.split(arrays["qkv"], np.cumsum(rows[:-1]))
        return {f"piece{n}": x.copy() for n, x in enumerate(pieces)}

    fused = program_of({"qkv": [24, 4, 3]}, groups=[{"match": "qkv", "split_rows": split}])
    apart = program_of({f"piece{n}": [x, 4, 3] for n, x in enumerate(rows)})
    weights = random_params(fused)
    pieces = cut(weights)
    ours, theirs = fused.bind(weights, backend=backend), apart.bind(pieces, backend="reference")
    for step in range(4):
        grads = random_grads(fused, step)
        ours.step(grads)
        theirs.step(cut(grads))
        ours.step({})
    assert_close(weights["qkv"], np.concatenate(list(pieces.values())), factor=1000)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split_rows": 5}, "split_rows does not fit 'w': its 24 rows cannot be divided into 5"),
        ({"split_rows": [8, 8]}, r"it has 24 rows, and \[8, 8\] add up to 16"),
        ({"split_rows": [24, 0]}, "at least 1"),
        ({"split_rows": 2, "batch_axes": 1}, "cannot go with batch_axes"),
        ({"split_rows": 2, "kind": "adamw"}, "split_rows: is a setting of muon"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(settings, message):
    manifest = {"parameters": {"w": [24, 4, 3]}, "optimizer": "muon"}
    with pytest.raises(OptgraphError, match=message):
        compiled(manifest | {"groups": [{"match": "w", **settings}]})


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        ({"split_rows": [8, 4]}, {"split_rows": [4, 8]}, r"was \[8, 4\], and is \[4, 8\]"),
        ({}, {"max_precondition_dim": 6}, "needs its 'left', 'left_basis', which is not kept"),
        ({"split_rows": [6, 6]}, {"split_rows": 2}, None),
    ],
)
def test_a_record_loads_only_where_its_matrices_keep_their_meaning(tmp_path, then, now, message):
    def state_of(settings):
        program = compiled(
            {"parameters": {"w": [12, 5]}, "optimizer": {"kind": "soap", **settings}}
        )
        return program, program.bind(random_params(program), backend="reference")

    program, saved = state_of(then)
    saved.step(random_grads(program, 0))
    saved.save(path := tmp_path / "state.safetensors")
    _, state = state_of(now)
    if message:
        with pytest.raises(OptgraphError, match=message):
            state.load(path, strict=False)
    else:
        with pytest.warns(OptgraphWarning, match=r"was \(6, 6\), and is 2"):
            state.load(path)
        assert_identical(contents(state), contents(saved))
