"""Times a step on MiniLM in onnxruntime-training, by each route."""

import functools
import json

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

from optgraph.base.cores import available_cores
from optgraph.embed.embedding import LIBRARY, embed
from optgraph.export.targets import find_target
from optgraph.ort import CheckpointState, Module, Optimizer, make_artifacts
from optgraph.ort._installation import import_training
from tools.benchmarks.cells import compared

MANIFEST = {"optimizer": {"kind": "adamw", "convention": "onnxruntime", "lr": 1e-5}, "ema": {}}
KERNELS = "native", "portable"


def minilm():
    """The model, and a batch with its target."""
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 384
    tokens = np.ones((1, 4), np.int64)
    return model, (tokens, tokens, 0 * tokens, np.zeros((1, 4, 384), np.float32))


def one_layer():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17]>
        layer (float[N, 2] x) => (float[N, 2] y) { y = MatMul(x, w) }
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(2, dtype="f"), "w"))
    return model, (np.ones((1, 2), "f"), np.zeros((1, 2), "f"))


def load(folder):
    """The checkpoint's state and the training module in a folder of artifacts."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = available_cores()
    # Or the idle pools of the other contenders would take the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for library in folder.glob(f"{LIBRARY}.*"):
        options.register_custom_ops_library(str(library))
    state = CheckpointState.load_checkpoint(folder / "checkpoint")
    return state, Module(folder / "training_model.onnx", state, session_options=options)


def train_call(module, batch, do_step):
    module.lazy_reset_grad()
    module(*batch, np.array([do_step]))


def measure(run):
    model, batch = one_layer() if run.is_tiny else minilm()
    plain, manifest = run.scratch / "plain", run.scratch / "manifest.json"
    adamw = import_training("artifacts").OptimType.AdamW
    make_artifacts(model, MANIFEST, plain, loss="MSELoss", optimizer=adamw)
    manifest.write_text(json.dumps(MANIFEST))

    (_, stock_module), (state, module) = load(plain), load(plain)
    stock_module(*batch)
    module(*batch)
    stock = import_training("api").Optimizer(plain / "optimizer_model.onnx", stock_module)
    calls = {"stock": stock.step, "python": Optimizer(MANIFEST, state).step}
    target = find_target(None, run.size(None, "native"))
    for kernel in KERNELS:
        embed(manifest, plain, run.scratch / kernel, kernel, False, target)
        _, embedded = load(run.scratch / kernel)
        for do_step in (True, False):
            calls[kernel, do_step] = functools.partial(train_call, embedded, batch, do_step)

    found = run.medians(calls, 8)
    yield "ort", "`Optimizer`", *compared(found["python"], found["stock"])
    for kernel in KERNELS:
        step = found[kernel, True] - found[kernel, False]
        yield "ort", f"`--kernel {kernel}`", *compared(step, found["stock"])
