# shellcheck shell=bash
# What the tests of the wheels share. It leaves its caller in a temporary folder.
set -euo pipefail
source_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
unset "${!BATCHFIT_@}" "${!LUA_@}" PYTHONPATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() { echo "$*" >&2 && exit 1; }
quietly() { "$@" >"$work/log" 2>&1 || fail "$(cat "$work/log")"; }
# scripts/release makes its environment.
pip() { "$source_dir/build/release/bin/python" -m pip "$@"; }

# Usage: train first|again PYTHON...
train() {
  quietly "${@:2}" "$source_dir/tests/wheels/train.py" "$source_dir/README.md" records "$1"
  tail -n 1 "$work/log"
}

# Usage: fetch_torch FOLDER PLATFORM VERSION
# pip would choose PyTorch's dependencies for this system, and so bring CUDA along.
fetch_torch() {
  [[ ! -e $1/.torch-$3 ]] || return 0
  quietly pip install --upgrade --target "$1" --platform "$2" --python-version 3.11 --only-binary :all: \
    --no-compile --no-deps "torch==$3.*" numpy filelock fsspec jinja2 markupsafe 'mpmath<1.4' networkx sympy \
    typing-extensions pip
  touch "$1/.torch-$3"
}

check_notices() {
  grep -rq PUC-Rio "$1"/batchfit-*.dist-info/licenses || fail "the wheel lacks Lua's notice"
  grep -rq 'Petri Lehtinen' "$1"/batchfit-*.dist-info/licenses || fail "the wheel lacks jansson's notice"
}
