"""Says what the other benchmarks run on."""

import importlib.metadata
import platform
import re
from pathlib import Path

from optgraph.base.cores import available_cores

INSTRUCTIONS = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_bf16": "bfloat16", "asimd": "NEON"}


def measure(run):
    description = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", description)
    instructions = [name for flag, name in INSTRUCTIONS.items() if flag in description.split()]
    software = [f"Python {platform.python_version()}"]
    software += [f"{x} {importlib.metadata.version(x)}" for x in ("torch", "apache-tvm")]
    cpu = model[1] if model else platform.machine()
    yield "machine", cpu, str(available_cores()), ", ".join(instructions), ", ".join(software)
