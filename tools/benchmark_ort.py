"""Time a step on MiniLM in onnxruntime-training.

Usage: .venv-training/bin/python tools/benchmark_ort.py [--seconds S]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from figure_rows import compared, print_row
from huggingface_hub import hf_hub_download

from optgraph.bench.measure import interleave
from optgraph.embed.embedding import LIBRARY, embed
from optgraph.export.targets import find_target
from optgraph.ort import CheckpointState, Module, Optimizer, make_artifacts
from optgraph.ort._installation import import_training

THREADS = 2
MANIFEST = {"optimizer": {"kind": "adamw", "convention": "onnxruntime", "lr": 1e-5}, "ema": {}}
TOKENS = np.ones((1, 4), np.int64)
BATCH = (TOKENS, TOKENS, 0 * TOKENS, np.zeros((1, 4, 384), np.float32))


def load(folder):
    """The checkpoint's state and the training module in a folder of artifacts."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Or the idle pools of the other contenders would take the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for library in folder.glob(f"{LIBRARY}.*"):
        options.register_custom_ops_library(str(library))
    state = CheckpointState.load_checkpoint(folder / "checkpoint")
    return state, Module(folder / "training_model.onnx", state, session_options=options)


def measure(root, seconds):
    """The median milliseconds of each way to step. An "idle" one runs the model with no step."""
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 384
    adamw = import_training("artifacts").OptimType.AdamW
    plain = root / "plain"
    make_artifacts(model, MANIFEST, plain, loss="MSELoss", optimizer=adamw)
    (root / "m.json").write_text(json.dumps(MANIFEST))

    (_, stock_module), (state, module) = load(plain), load(plain)
    stock_module(*BATCH)
    module(*BATCH)
    stock = import_training("api").Optimizer(plain / "optimizer_model.onnx", stock_module)
    contenders = {"stock": stock.step, "python": Optimizer(MANIFEST, state, threads=THREADS).step}
    for kernel in ("native", "portable"):
        embed(root / "m.json", plain, root / kernel, kernel, False, find_target(None, None))
        embedded = load(root / kernel)[1]
        for label, do_step in ((kernel, True), (f"{kernel} idle", False)):

            def call(module=embedded, do_step=do_step):
                module.lazy_reset_grad()
                module(*BATCH, np.array([do_step]))

            contenders[label] = call
    return {name: timing.median_ms for name, timing in interleave(contenders, seconds).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    with tempfile.TemporaryDirectory() as folder:
        times = measure(Path(folder), parser.parse_args().seconds)
    rows = {"`Optimizer`": times["python"]}
    rows |= {f"`--kernel {k}`": times[k] - times[f"{k} idle"] for k in ("native", "portable")}
    for label, ms in rows.items():
        print_row("ort", label, *compared(ms, times["stock"]))


if __name__ == "__main__":
    main()
