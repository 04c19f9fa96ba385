"""Run a command as if this machine had a CUDA card: `python tests/cuda/emulate.py pytest -m gpu`.

It puts stand-ins for the driver and for nvcc in place. Kernels run under ASan and UBSan.
PLANTED_FAULT="pattern -> replacement" changes their source first. With COUNT_ACCESSES=1 they are
built without the sanitizers, and report each access to the driver instead.

The stand-in for nvcc only writes each kernel to a C++ file that is named by its digest. The driver
builds a file when its kernel is first launched. So manifests share the kernels that they have in
common, and one that never runs is never built.
"""

import hashlib
import os
import re
import shlex
import shutil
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
# C++'s headers and libraries would take longer than most kernels do. The driver has loaded those
# libraries, and a kernel finds them through it. It throws nothing, and its stack is not checked.
BARE = ["-pipe", "-nostdinc++", "-nodefaultlibs", "-fno-exceptions"]
BARE += ["-fno-asynchronous-unwind-tables", "-fno-sanitize-address-use-after-scope"]
KERNEL = re.compile(r'^(extern "C" __global__ [^\n]*?)(\w+)(\(\w+ \w+\) {.*?^}\n)', re.M | re.S)
DECLARATION = re.compile(r'^extern "C" __global__ .*\);$', re.M)


def nvcc(arguments):
    """Writes an image: a line with the architecture, then each kernel's name and path on a line."""
    folder, source = Path(os.environ["EMULATED_CUDA"]), Path(arguments[-1]).read_text()
    checks = COUNT if os.environ.get("COUNT_ACCESSES") else SANITIZE
    if fault := os.environ.get("PLANTED_FAULT"):
        source, count = re.subn(*fault.split(" -> "), source)
        assert count, "the fault was not planted"
    source = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 static", source)
    prelude = DECLARATION.sub("", KERNEL.sub("", source)).strip()
    assert "__global__" not in prelude, "a kernel was not recognised"

    lines = [x.removeprefix("-arch=") for x in arguments if x.startswith("-arch=")]
    for before, name, after in KERNEL.findall(source):
        code = f"{prelude}\n{before}kernel{after}EXPORT(kernel)\n"
        path = folder / hashlib.sha256(repr((code, checks)).encode()).hexdigest()
        if not path.with_suffix(".cpp").exists():
            write_whole(path.with_suffix(".flags"), " ".join(checks))
            write_whole(path.with_suffix(".cpp"), code)
        lines.append(f"{name} {path}")
    Path(arguments[arguments.index("-o") + 1]).write_text("\n".join(lines) + "\n")


def write_whole(path, text):
    """Another process may be writing the same file, or reading it."""
    scratch = path.with_name(f"{path.name}.{os.getpid()}")
    scratch.write_text(text)
    scratch.replace(path)


def write_script(path, *lines):
    path.write_text("\n".join(["#!/bin/sh -e", *lines, ""]))
    path.chmod(0o755)


def sanitizer_libraries():
    """What a program that was built without ASan must preload, or None if there is none."""
    if not shutil.which("g++"):
        return None
    paths = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return " ".join(paths) if all(Path(path).is_absolute() for path in paths) else None


def install(folder):
    """Makes the stand-ins, and returns the environment's variables that lead to them."""
    driver = folder / "libcuda.so.1"
    command = [*COMPILE, *SANITIZE, "-O1", HERE / "driver.cpp", f"-Wl,-soname,{driver.name}"]
    subprocess.run([*command, "-o", driver], check=True)
    # g++ takes the precompiled header where its flags are the same, and otherwise the plain one.
    header = shutil.copy(HERE / "device.h", folder)
    subprocess.run([*COMPILE, *BARE, *SANITIZE, "-c", "-x", "c++-header", header], check=True)
    build = shlex.join([*COMPILE, *BARE, "-include", header])
    this_script = shlex.join([sys.executable, "-S", str(HERE / "emulate.py")])
    write_script(
        folder / "nvcc",
        # The version is part of the key under which optgraph caches an image.
        '[ "$1" != --version ] || exec /bin/echo "$EMULATED_CUDA $PLANTED_FAULT $COUNT_ACCESSES"',
        f'LD_PRELOAD= exec {this_script} nvcc "$@"',
    )
    write_script(
        folder / "build",
        f"export PATH={shlex.quote(os.environ['PATH'])}",
        f'{build} "@$1.flags" "$1.cpp" "{driver}" -lgcc -o "$1.$$"',
        'mv "$1.$$" "$1.so"',
    )
    return {
        "EMULATED_CUDA": str(folder),
        "OPTGRAPH_NVCC": str(folder / "nvcc"),
        "LD_LIBRARY_PATH": str(folder),
        "LD_PRELOAD": sanitizer_libraries(),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
    }


def what_is_missing():
    if not sanitizer_libraries():
        return "g++ with its sanitizers"
    try:
        import cuda.bindings  # noqa: F401
    except ImportError:
        return "the package cuda-bindings"
    return None


def main(command):
    if missing := what_is_missing():
        print(f"Skipped the emulated GPU: it needs {missing}, which this machine lacks.")
        return 1 if os.environ.get("OPTGRAPH_TEST_EVERYTHING") else 0
    with tempfile.TemporaryDirectory(prefix="emulated-cuda-") as folder:
        return subprocess.run(command, env=os.environ | install(Path(folder))).returncode


if __name__ == "__main__":
    sys.exit(nvcc(sys.argv[2:]) if sys.argv[1] == "nvcc" else main(sys.argv[1:]))
