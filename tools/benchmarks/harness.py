"""What every benchmark measures with. It imports no torch, which one environment lacks."""

import importlib
import json
import os
import pkgutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from optgraph.bench.measure import time_rounds
from tools.benchmarks import cases

ROOT = Path(__file__).resolve().parents[2]
NAMES = [module.name for module in pkgutil.iter_modules(cases.__path__)]
# onnxruntime-training cannot share an environment with the other benchmarks' packages.
IN_TRAINING_ENVIRONMENT = ["ort"]
FEWEST_ROUNDS = 5
LONGEST_TINY_AXIS = 16


@dataclass(frozen=True)
class Run:
    """One run of one benchmark.

    A tiny run only shows that the benchmark still works. It has tiny shapes, takes one round, stays
    in this process, and needs neither a download nor a package beyond those of the tests.
    """

    # An empty folder for the benchmark's own files.
    scratch: Path
    is_tiny: bool = False
    # Where a benchmark that draws a chart of its own leaves it.
    charts: Path | None = None

    def size(self, full, tiny):
        return tiny if self.is_tiny else full

    def each(self, items):
        """All of these, or in a tiny run only the first, since each has kernels to compile."""
        return list(items)[: self.size(None, 1)]

    def manifest(self, workload):
        """The manifest of one of `tools/workloads`: a clip, AdamW and an EMA."""
        manifest = yaml.safe_load((ROOT / f"tools/workloads/{workload}.yaml").read_bytes())
        if self.is_tiny:
            for shape in manifest["parameters"].values():
                shape[:] = [min(length, LONGEST_TINY_AXIS) for length in shape]
        return manifest

    def shapes(self, workload):
        """The shape of each of a workload's tensors, by name."""
        return self.manifest(workload)["parameters"]

    def rounds(self, contenders, seconds, before=None, fewest=FEWEST_ROUNDS):
        """Each contender's milliseconds in each round of one interleaved run.

        Args:
            contenders: Functions by name. Each is called twice before the first round.
            seconds: How long the rounds should take together.
            before: Functions by the same names. Each runs, untimed, just before its contender.
            fewest: How many rounds to take even if that needs longer.
        """
        return time_rounds(contenders, self.size(seconds, 0), before, self.size(fewest, 1))

    def medians(self, contenders, seconds, before=None, fewest=FEWEST_ROUNDS):
        """Each contender's median milliseconds over `rounds`."""
        rounds = self.rounds(contenders, seconds, before, fewest)
        return {name: statistics.median(times) for name, times in rounds.items()}

    def script(self, source, is_cold=False):
        """Runs Python source in a new process, and returns what it has assigned to `result`.

        With `is_cold`, optgraph and `torch.compile` start with empty caches.
        """
        if self.is_tiny:
            exec(source, variables := {})
            return variables["result"]
        with tempfile.TemporaryDirectory() as folder:
            # torch keeps its precompiled headers among the temporary files, whatever its cache is.
            caches = ("OPTGRAPH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
            environment = os.environ | dict.fromkeys(caches if is_cold else (), folder)
            command = [sys.executable, "-c", f"{source}\nimport json\nprint(json.dumps(result))"]
            output = subprocess.check_output(command, cwd=ROOT, env=environment)
        return json.loads(output.splitlines()[-1])


def rows_of(name, is_tiny=False, charts=None):
    """Runs a benchmark in this process, and yields its rows."""
    module = importlib.import_module(f"{cases.__name__}.{name}")
    with tempfile.TemporaryDirectory() as scratch:
        yield from module.measure(Run(Path(scratch), is_tiny, charts))
