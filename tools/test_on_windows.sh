#!/usr/bin/env bash
# Installs the wheel for Windows under Wine, and runs a core set of the tests on it. It needs
# Debian's wine and wine64, and micromamba.
# Usage: test_on_windows.sh PYTHON [ARGUMENT...]    where arguments for pytest replace the core set
set -euo pipefail
host=$(realpath -s "$1")
shift
cd "$(dirname "$0")/.."
checkout=$PWD
place=$(realpath -m "${OPTGRAPH_PLATFORMS:-build/platforms}")/windows
# Everything lies in a folder whose name has a space, an accent, and letters of no western code page.
home="$place/Zoë 山田"
venv=$home/venv work=$home/work

export WINEPREFIX=$place/wine WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEPATH="Z:$place/python;Z:$place/python/Library/bin"
# No prompts to install .NET or a browser, and Microsoft's own C library where a program has it.
export WINEDLLOVERRIDES='mscoree=;mshtml=;ucrtbase=n,b'
# Wine does not answer what torch's OpenMP asks about the cores.
export KMP_AFFINITY=disabled
# Python cannot start if a standard stream is a file of this system.
windows() { env -u PYTHONPATH -u OPTGRAPH_TEST_CACHE wine "$@" < /dev/null 2>&1 | cat; }

requirements=$("$host" -c 'import tomllib
for line in tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]:
    print(line.partition(";")[0])')
if [ "$(cat "$place/installed" 2> /dev/null)" != "$requirements" ]; then
  rm -rf "$place" && mkdir -p "$work/temp"
  micromamba create -qy -p "$place/python" --platform win-64 -c conda-forge python=3.11
  windows winecfg -v win10
  for name in TMP TEMP; do windows reg add 'HKCU\Environment' /f /v $name /d "Z:$work/temp"; done
  "$host" -m ziglang cc -target x86_64-windows-gnu -shared -s tests/windows/random_bytes.c \
    -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
  windows "$place/python/python.exe" -m venv "Z:$venv"
  install=("$host" -m pip install -q --no-compile --no-warn-conflicts --only-binary :all:
    --python-version 3.11 --platform win_amd64 --target "$venv/Lib/site-packages")
  # pip would choose torch's dependencies for Linux, so they are named here.
  "${install[@]}" --no-deps torch==2.13.0
  "${install[@]}" -r <(echo "$requirements") colorama fsspec jinja2 networkx sympy \
    hypothesis onnxruntime pytest
  echo "$requirements" > "$place/installed"
fi

# The tests go without the source, so that they can import only what the wheel installs.
rm -rf "$work" && mkdir -p "$work/temp"
cp -r tests tools examples docs ./*.md pyproject.toml "$work"
tools/build_wheels.sh "$host" "$work/dist" win_amd64
windows "$venv/Scripts/python.exe" -m pip install --quiet --disable-pip-version-check --no-index \
  --no-deps --force-reinstall "Z:$(echo "$work"/dist/*.whl)"

"$host" -m tests.windows.from_linux "$work/exchange"
cd "$work"
# The core set leaves out torch's profiler, after which a process can hang at its exit under Wine.
windows "$venv/Scripts/python.exe" -m pytest -q "${@:-@tests/windows/core.txt}"
cd "$checkout"
[ $# -gt 0 ] || "$host" -m tests.windows.relay "$work/exchange" 2
