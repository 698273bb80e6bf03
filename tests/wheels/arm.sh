#!/usr/bin/env bash
# Installs the wheel for aarch64, and trains with it under qemu.
# shellcheck source=tests/wheels/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"
"$source_dir/scripts/release" dist aarch64 >/dev/null
root=$source_dir/build/cross/aarch64
packages=$root/python/lib/python3.11/site-packages
# Later versions for this processor need CUDA's libraries.
fetch_torch "$packages" manylinux_2_28_aarch64 2.9
# Emulated, that would take most of the time.
python3 -m compileall -q "$packages"/{torch,sympy} >/dev/null || true

arm() { qemu-aarch64 -cpu neoverse-n1 -L "$root/compiler/aarch64-conda-linux-gnu/sysroot" "$@"; }
quietly pip install --target site --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
  --only-binary :all: dist/*.whl
check_notices site
# An emulated program cannot start another, so the command is started from here.
EMULATED=1 PYTHONPATH=site train first arm "$root/python/bin/python"
quietly arm site/batchfit/bin/batchfit replay records/*/run.jsonl
quietly arm site/batchfit/bin/batchfit replay "$source_dir/tests/fuzz/seeds/journal/night.jsonl"
quietly arm site/batchfit/bin/batchfit check powers_of_two
