"""Makes on Linux what the tests on Windows use: `python -m tests.windows.from_linux FOLDER`."""

import subprocess
import sys
from pathlib import Path

import hatch_build
from tests.support import ROOT, run_command
from tests.windows import relay

EXAMPLE, TRIPLE = ROOT / "examples/export", "x86_64-windows-gnu"

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for run in relay.RUNS:
        relay.run_leg(folder, run, 0)
    step = folder / "step"
    (folder / "sgd.yaml").write_text("{parameters: {w: [99]}, optimizer: {kind: sgd, lr: 0.5}}")
    run_command("embed", folder / "sgd.yaml", "-o", step, "--triple", TRIPLE)
    run_command("export", EXAMPLE / "manifest.yaml", "-o", step, "--triple", TRIPLE)
    compiler = [*hatch_build.ZIG, "-target", TRIPLE, "-O2", "-ffp-contract=off", f"-I{step}"]
    sources = [EXAMPLE / "train.c", step / "optgraph.lib"]
    subprocess.run([*compiler, *sources, "-o", step / "train.exe"], check=True)
