"""What most tests need: arrays for a manifest, a bound state, and one set of tolerances."""

import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
from click.testing import CliRunner

import optgraph
from optgraph.api.program import compiled_step
from optgraph.base import dtypes
from optgraph.cli import main
from optgraph.runtime.arrays.devices import find_device

ROOT = Path(__file__).parent.parent
# The tests' own, so that loosening those of `verify` loosens no test. Each is relative to a
# tensor's largest value: a few dozen roundings, or one last place of 16 bits. Others must be equal.
TOLERANCES = {"float64": 1e-12, "float32": 4e-6, "float16": 2**-10, "bfloat16": 2**-7}


def _has_a_card():
    try:
        return find_device("cuda") is not None
    except optgraph.OptgraphError:
        return False


# Under tests/cuda/emulate.py too.
HAS_A_CARD = _has_a_card()
HOST_BACKENDS = ["tvm", "onnxruntime", "reference"]
BACKENDS = HOST_BACKENDS + ["cuda"] * HAS_A_CARD
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
LEAN = {"moments": "bfloat16", "ema": "bfloat16", "master": False}
# `a` ends within a block, and `b` is too small for 8 bits.
PACKED = {
    "parameters": {
        "a": {"shape": [67, 71], "dtype": "bfloat16"},
        "b": {"shape": [33], "dtype": "bfloat16"},
    },
    "optimizer": "adamw",
    "clip": {"norm": 1},
    "ema": {"decay": 0.9},
    "precision": {"moments": "8bit", "master": "split8"},
}


def compiled(manifest):
    """Kernels are built only if a test binds them."""
    return optgraph.compile(manifest, target="onnx")


def spec_of(program):
    return compiled_step(program).spec


def normal(rng, shape, dtype="float32", scale=1.0):
    return np.array(scale * rng.standard_normal(shape)).astype(dtypes.NUMPY[dtype])


def random_params(program, seed=0):
    rng = np.random.default_rng(seed)
    return {p.name: normal(rng, p.shape, p.dtype) for p in spec_of(program).parameters}


def random_grads(program, seed, scale=1.0):
    rng = np.random.default_rng(1000 + seed)
    parameters = spec_of(program).parameters
    return {p.name: normal(rng, p.shape, p.grad_dtype, scale) for p in parameters if p.grad_dtype}


def random_stats(program, seed):
    rng = np.random.default_rng(2000 + seed)
    return {
        r.name: [normal(rng, r.shape, r.dtype) for _ in range(rng.integers(4))]
        for r in spec_of(program).running
    }


def bound(manifest, backend="tvm", **options):
    program = compiled(manifest)
    return program, program.bind(random_params(program), backend=backend, **options)


def one_tensor(value, backend, dtype="float32", **manifest):
    """The parameter `p` with this value, and its state."""
    p = np.array(value, dtypes.NUMPY[dtype])
    parameters = {"p": {"shape": list(p.shape), "dtype": dtype}}
    return p, compiled({"parameters": parameters, **manifest}).bind({"p": p}, backend=backend)


def train(program, state, steps):
    """Steps by number, with an absent gradient, micro-batches and statistics now and then."""
    reports = []
    for step in steps:
        # Shrinking gradients, without which amsgrad does nothing.
        grads = random_grads(program, step, scale=0.5**step)
        if step % 4 == 1 and grads:
            del grads[next(iter(grads))]
        if step % 4 == 2:
            state.accumulate(random_grads(program, 500 + step, scale=0.5**step))
        reports.append(state.step(grads, stats=random_stats(program, step), loss=1 / (1 + step)))
    return reports


def contents(state):
    """A copy of all that lasts from step to step, by its name in the graph."""
    return {
        name: np.array(array)
        for name, array in state._state.arrays.items()
        if "/" in name and name not in ("hyper/grad_scale", "hyper/lr_factor", "hyper/loss")
    }


def assert_identical(a, b):
    assert a.keys() == b.keys()
    for name in a:
        assert a[name].dtype == b[name].dtype and a[name].shape == b[name].shape, name
        assert a[name].tobytes() == b[name].tobytes(), name


def assert_close(actual, expected, name="", dtype=None, factor=1):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, name
    tolerance = factor * TOLERANCES.get(dtype or actual.dtype.name, 0)
    expected = expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(
        actual.astype(np.float64), expected, rtol=0, atol=tolerance * scale, err_msg=name
    )


def assert_same_update(actual, expected, start, steps, name="", factor=1):
    """Compares what `steps` steps did to a weight, which is far less than the weight itself.

    The tolerance is relative to the largest update. Beyond it, an element may be off only by the
    rounding of its own value, once in each step.
    """
    assert_close(actual, expected, name, factor=factor)
    dtype = np.asarray(actual).dtype
    actual, expected, start = (np.asarray(x).astype(np.float64) for x in (actual, expected, start))
    largest = np.abs(expected - start).max(initial=0)
    rounding = steps * float(ml_dtypes.finfo(dtype).eps) * np.maximum(abs(start), abs(expected))
    excess = (np.abs(actual - expected) - rounding).max(initial=0)
    assert excess <= factor * TOLERANCES[dtype.name] * largest, (
        f"{name}: an update of {largest:.3g} is off by {excess:.3g}"
    )


def assert_states_close(actual, expected):
    """A sum over all tensors is float64, but its terms may be float32."""
    assert actual.keys() == expected.keys()
    for name in actual:
        dtype = "float32" if name.startswith("overall/") else None
        assert_close(actual[name], expected[name], name, dtype)


def run_command(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def run_python(code, *arguments, python=sys.executable, timeout=300, **options):
    result = subprocess.run(
        [python, "-c", textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        **{"cwd": ROOT, **options},
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_example(name, *arguments, epilogue=""):
    code = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')\n"
    return run_python(code + epilogue, ROOT / "examples" / name, *arguments, timeout=900)


def run_page(page):
    """In order: YAML is saved under the name in its first comment, Python shares its names."""
    text, namespace = page.read_text("utf-8"), {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "yaml" and (named := re.match(r"# (\w+\.yaml)\n", code)):
            Path(named[1]).write_text(code)
            if re.search("^(model|parameters):", code, re.M):
                compiled(named[1])
        elif language == "sh":
            for line in re.findall(r"^optgraph (.*)", code, re.M):
                run_command(*shlex.split(line, comments=True))
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (link or page.name)
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), f"{link}#{anchor}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}
