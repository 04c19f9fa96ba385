"""Random manifests that are valid."""

from hypothesis import strategies as st

from optgraph.compiler.optimizers import OPTIMIZERS
from optgraph.compiler.optimizers.definition import SettingError

# Large enough that no tensor is one number, which can cancel and leave no scale to judge by.
SHAPES = st.sampled_from([[15], [16], [17], [0], [3, 0], [5, 7], [2, 1, 3, 4], [32769]])
DTYPES = st.sampled_from(["float32", "float32", "float64", "float16", "bfloat16"])


def optional(**keys):
    return st.fixed_dictionaries({}, optional=keys)


def examples(optimizer):
    """For each of its settings, the values to try."""
    numbers = {key: getattr(optimizer.settings[key], "examples", 0) for key in optimizer.defaults()}
    return {"convention": list(optimizer.conventions)} | numbers | optimizer.choices()


def is_valid(optimizer, given):
    try:
        optimizer.resolve(given)
    except SettingError:
        return False
    return True


def settings_of(optimizer, inherited):
    keys = {key: st.sampled_from(values) for key, values in examples(optimizer).items()}
    # An "off" is false in a manifest.
    drawn = optional(**keys).map(lambda own: {k: x != "off" and x for k, x in own.items()})
    return drawn.filter(lambda own: is_valid(optimizer, inherited | own))


BUILT_IN = [kind for kind in OPTIMIZERS if kind != "custom"]
EMA = st.builds(
    lambda schedule, more: {"schedule": schedule, **more},
    st.sampled_from(["constant", "ratio", "warm", "power", "debiased", "swa"]),
    optional(
        decay=st.just(0.7),
        min_decay=st.just(0.3),
        update_after_step=st.integers(0, 2),
        update_every=st.integers(1, 3),
    ),
)
REST = optional(
    schedule=st.sampled_from(
        [
            {"kind": "constant", "warmup_steps": 2},
            {"kind": "linear", "warmup_steps": 1, "total_steps": 4, "min_factor": 0.1},
            {"kind": "cosine", "total_steps": 5},
            {"kind": "wsd", "warmup_steps": 1, "decay_steps": 2, "total_steps": 4},
            {"kind": "multi_step", "milestones": [1, 3]},
        ]
    ),
    clip=st.sampled_from([{"norm": 1.5}, {"norm": 0.7, "scope": "tensor"}, {"value": 0.3}]),
    skip_nonfinite=st.sampled_from([False, True, "tensor"]),
    ema=EMA,
    running_state=st.sampled_from(
        [{"r": [33]}, {"r": {"shape": [4, 5], "momentum": "cumulative"}, "s": [17]}]
    ),
    precision=optional(grads=st.just("float32")),
)


@st.composite
def manifests(draw):
    tensors = st.fixed_dictionaries({"shape": SHAPES, "dtype": DTYPES})
    parameters = {
        f"t{n}": tensor for n, tensor in enumerate(draw(st.lists(tensors, min_size=1, max_size=3)))
    }
    kind = draw(st.sampled_from(BUILT_IN))
    shared = draw(settings_of(OPTIMIZERS[kind], {}))
    manifest = {"parameters": parameters, "optimizer": {"kind": kind, **shared}}
    if not OPTIMIZERS[kind].sums_all and draw(st.booleans()):
        manifest["groups"] = [{"match": "t0", **draw(settings_of(OPTIMIZERS[kind], shared))}]
    rest = draw(REST)
    if "warmup_steps" in OPTIMIZERS[kind].settings:  # which no schedule may go with
        rest.pop("schedule", None)
    if rest.get("skip_nonfinite") == "tensor" and "norm" in rest.get("clip", {}):
        rest["clip"] = rest["clip"] | {"scope": "tensor"}
    return manifest | rest
