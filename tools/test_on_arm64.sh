#!/usr/bin/env bash
# Runs a core set of the tests in an Arm64 Python under qemu-user. Usage: test_on_arm64.sh PYTHON
set -euo pipefail
cd "$(dirname "$0")/.."
host=$(realpath -s "$1") arm=$PWD/build/arm64

if [ ! -e "$arm/installed" ]; then
  micromamba create -qy -p "$arm/python" --platform linux-aarch64 -c conda-forge python=3.11
  "$host" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
    grep -v ziglang > "$arm/requirements"
  platforms=$(printf -- '--platform manylinux_2_%s_aarch64 ' $(seq 17 36))
  "$host" -m pip install -q --target "$arm/packages" --only-binary :all: --python-version 3.11 \
    $platforms --platform manylinux2014_aarch64 -r "$arm/requirements" pytest hypothesis
  # The linker cross-links, so this machine's own serves.
  ln -s "$("$host" -c 'import ziglang; print(ziglang.__path__[0])')" "$arm/packages/ziglang"
  touch "$arm/installed"
fi

# As sys.executable, it keeps the compiler's child process under the emulator too.
cat > "$arm/python/bin/emulated" <<END
#!/bin/sh
exec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$arm/python/bin/emulated" "$arm/python/bin/python3.11" "\$@"
END
chmod +x "$arm/python/bin/emulated"

# A copy, so that this machine's native runtime stays in place.
rm -rf "$arm/source" && mkdir "$arm/source"
cp -r optgraph passes/optgraph_passes tests examples pyproject.toml "$arm/source"
"$host" -c 'import sys, hatch_build as b; b.build(b.Path(sys.argv[1]), [*b.ZIG, "-target", "aarch64-linux-gnu"])' \
  "$arm/source/optgraph/native/runtime.abi3.so"

cd "$arm/source"
PYTHONPATH=$arm/source:$arm/packages "$arm/python/bin/emulated" -m pytest -q -k 'not onnxruntime' \
  tests/test_backends_agree.py::test_results_do_not_depend_on_threads \
  tests/rules/test_known_answers.py \
  tests/runtime/test_stepping.py::test_a_step_that_reads_the_last_micro_batch_equals_one_that_adds_it_first
