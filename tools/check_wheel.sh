#!/usr/bin/env bash
# Build the wheel, install it with no extras outside the checkout, and use it there. Then do the
# same with the last commit, from a git URL. Nothing that runs here can find a system compiler.
# Usage: check_wheel.sh [PYTHON [USERS_PYTHON]]    where the first builds and the second installs
set -euo pipefail
python=$(realpath --no-symlinks "${1:-$(command -v python3)}")
users_python=$(realpath --no-symlinks "${2:-$python}")
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export OPTGRAPH_CACHE_DIR="$scratch/cache"
mkdir bin
ln -s "$(command -v git)" bin/

bare() { env -u CC -u PYTHONPATH PATH="$scratch/bin" "$@"; }

main_job() {
    rm -rf build cache
    bare env/bin/optgraph compile lora.yaml
    bare env/bin/optgraph bench build/lora --seconds 0
}

bare "$python" -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }
"$users_python" -m venv env
bare env/bin/pip install --quiet dist/*.whl
cp "$checkout/tools/workloads/lora.yaml" .
main_job
test -f env/lib/python3*/site-packages/optgraph/py.typed

bare env/bin/pip install --quiet --force-reinstall --no-deps "git+file://$checkout"
main_job
