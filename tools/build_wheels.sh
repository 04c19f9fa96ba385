#!/usr/bin/env bash
# Builds the source archive and a wheel for each platform, on Linux. It needs micromamba.
# Usage: build_wheels.sh PYTHON OUTPUT [TAG...]    where hatch_build.py lists the tags
set -euo pipefail
python=$(realpath -s "$1") output=$(realpath -m "$2")
shift 2
cd "$(dirname "$0")/.."
platforms=$(realpath -m "${OPTGRAPH_PLATFORMS:-build/platforms}")
tags=${*:-$("$python" -c 'import hatch_build; print(*hatch_build.WHEELS)')}

for tag in $tags; do
  # Only the headers of this Python and NumPy are used, and on Windows its import library.
  headers=$platforms/headers/$tag
  if [ ! -e "$headers/installed" ]; then
    case $tag in
      manylinux*x86_64) conda=linux-64 ;;
      manylinux*aarch64) conda=linux-aarch64 ;;
      macosx*arm64) conda=osx-arm64 ;;
      win_amd64) conda=win-64 ;;
    esac
    rm -rf "$headers"
    micromamba create -qy -p "$headers" --platform $conda -c conda-forge --no-deps python=3.11
    "$python" -m pip install -q --no-compile --target "$headers/packages" --only-binary :all: \
      --no-warn-conflicts --python-version 3.11 --platform "$tag" 'numpy>=2.1,<3'
    touch "$headers/installed"
  fi
  # It builds from the source archive, so this machine's own runtime stays in place.
  OPTGRAPH_BUILD_FOR=$tag OPTGRAPH_BUILD_PYTHON=$headers \
    "$python" -m build --quiet --no-isolation --outdir "$output"
done
