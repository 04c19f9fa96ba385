"""Run a command as if this machine had a CUDA card: `python tests/cuda/emulate.py pytest -m gpu`.

It puts stand-ins for the driver and for nvcc in place. Kernels run under ASan and UBSan.
PLANTED_FAULT="pattern -> replacement" changes their source first. With COUNT_ACCESSES=1 they are
built without the sanitizers, and report each access to the driver instead.
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMPILE = ["g++", "-shared", "-fPIC", "-w", "-ffp-contract=off", "-fno-strict-aliasing"]
COMPILE += ["-fstack-clash-protection"]
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "--param=asan-stack=0"]
COUNT = ["-DCOUNT_ACCESSES", "-fsanitize=kernel-address", "--param=asan-stack=0"]
COUNT += ["--param=asan-globals=0", "--param=asan-instrumentation-with-call-threshold=0"]
COUNT += ["-Wl,-Bsymbolic"]  # or ASan's own library would take the calls


def nvcc(arguments):
    folder, fault = Path(os.environ["EMULATED_CUDA"]), os.environ.get("PLANTED_FAULT", "")
    checks = COUNT if os.environ.get("COUNT_ACCESSES") else SANITIZE
    if arguments == ["--version"]:
        print("emulated", folder, fault, checks)
        return
    source = Path(arguments[-1]).read_text()
    if fault:
        source, count = re.subn(*fault.split(" -> "), source)
        assert count, "the fault was not planted"
    source = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 static", source)
    source += "".join(
        f"EXPORT({name})\n" for name in re.findall(r"__global__ .*?(\w+)\(\w+ \w+\) {", source)
    )
    library = folder / f"{hashlib.sha256(repr((source, checks)).encode()).hexdigest()}.so"
    if not library.exists():
        scratch = library.with_suffix(f".{os.getpid()}")
        command = [*COMPILE, *checks, "-include", HERE / "device.h", "-xc++", "-", "-xnone"]
        command += [folder / "libcuda.so.1", "-o", scratch]
        subprocess.run(command, input=source, text=True, check=True)
        scratch.replace(library)
    (architecture,) = (x.removeprefix("-arch=") for x in arguments if x.startswith("-arch="))
    Path(arguments[arguments.index("-o") + 1]).write_text(f"{architecture} {library}")


def main(command):
    with tempfile.TemporaryDirectory(prefix="emulated-cuda-") as folder:
        driver = [HERE / "driver.cpp", "-Wl,-soname,libcuda.so.1", "-o", f"{folder}/libcuda.so.1"]
        subprocess.run([*COMPILE, *SANITIZE, "-O1", *driver], check=True)
        script = (
            f'#!/bin/sh\nLD_PRELOAD= exec "{sys.executable}" -S "{HERE}/emulate.py" nvcc "$@"\n'
        )
        Path(folder, "nvcc").write_text(script)
        Path(folder, "nvcc").chmod(0o755)
        preloaded = (
            subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
            for name in ("libasan.so", "libstdc++.so")
        )
        environment = os.environ | {
            "EMULATED_CUDA": folder,
            "OPTGRAPH_NVCC": f"{folder}/nvcc",
            "LD_LIBRARY_PATH": folder,
            "LD_PRELOAD": " ".join(preloaded),
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        }
        return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(nvcc(sys.argv[2:]) if sys.argv[1] == "nvcc" else main(sys.argv[1:]))
