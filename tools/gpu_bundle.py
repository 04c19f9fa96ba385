"""Pack one file that checks and times the CUDA kernels on an offline machine.

That machine needs Python 3.12, a torch for CUDA and a card. The bundle holds each kernel's CUDA
source, which the NVRTC that comes with torch builds for that very card, so it needs no TVM.

Usage: python tools/gpu_bundle.py [OUT.zip]
Then, there: python -m zipfile -e OUT.zip bundle && python bundle/run.py
"""

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu.checks import CHECKS
from gpu.loops import RACES, SHAPES, Decoder

import optgraph
from optgraph.api import build, hosting
from optgraph.api.program import compiled_step

ROOT = Path(__file__).resolve().parent.parent
MOST_BYTES = 60 << 20
# What the PyTorch classes and the checks import.
NEEDED = "numpy ml_dtypes onnx pydantic pyyaml bracex platformdirs xxhash"
# An older torch does not bring these.
BINDINGS = {"cuda12": "cuda-bindings>=12.9.1,<13", "cuda13": "cuda-bindings>=13,<14"}


def fill(folder):
    """Put all of a bundle into a folder, apart from the wheels."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "tools/gpu", folder, ignore=ignored, dirs_exist_ok=True)
    shutil.copy(ROOT / "tools/benchmarks/cells.py", folder)
    for package in ("optgraph", "passes/optgraph_passes"):
        shutil.copytree(ROOT / package, folder / Path(package).name, ignore=ignored)

    os.environ["OPTGRAPH_CACHE_DIR"] = str(folder / "cache")
    steps = []
    for name, manifest in CHECKS.items():
        program = optgraph.compile(manifest, target="onnx")
        program.save(folder / "checks" / name)
        steps += [compiled_step(program), compiled_step(program).with_exact_products()]
    for race in RACES.values():
        for shape in SHAPES.values():
            race.ours(Decoder(shape.shrunk()).to(race.dtype))
    for step in (*steps, *hosting._steps.values()):
        build.build_cuda_source(step.graph, step.cuda_plan())
        step.plan()


def download(requirements, folder):
    options = ["--quiet", "--python-version=3.12", "--only-binary=:all:", "-d", folder]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *requirements], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("build/gpu_bundle.zip"))
    parser.add_argument("--run", action="store_true", help="run it here, and pack nothing")
    output = (arguments := parser.parse_args()).output
    with tempfile.TemporaryDirectory() as scratch:
        fill(folder := Path(scratch))
        if arguments.run:
            sys.exit(subprocess.run([sys.executable, folder / "run.py"]).returncode)
        pins = [f"{name}=={importlib.metadata.version(name)}" for name in NEEDED.split()]
        download(pins, folder / "wheels")
        for name, requirement in BINDINGS.items():
            download([requirement], folder / "wheels" / name)
        size = Path(shutil.make_archive(output.with_suffix(""), "zip", folder)).stat().st_size
    print(f"Wrote {output.with_suffix('.zip')}: {size / 2**20:.1f} MiB")
    sys.exit("That is over the limit of 60 MiB." if size > MOST_BYTES else 0)


if __name__ == "__main__":
    main()
