#!/usr/bin/env bash
# Installs the wheel for Windows under Wine and trains with it. Its journal and profile go on under
# Linux, and the other way round.
# shellcheck source=tests/wheels/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"
"$source_dir/scripts/release" dist windows >/dev/null
"$source_dir/scripts/setup-python"
home=$source_dir/build/cross/windows/python
packages=$home/Lib/site-packages
fetch_torch "$packages" win_amd64 2.13

# Under Wine, Python takes pipes for its standard streams, and no files.
wine() { : | timeout 300 "$source_dir/scripts/wine" "$@" 2>&1 | cat; }
export WINEPATH=$home/Library/bin
quietly wine "$home/python.exe" -m pip install --no-index --force-reinstall dist/*.whl
check_notices "$packages"
# Windows has this C runtime. Wine's own expands no wildcards.
cp "$home/ucrtbase.dll" "$packages/batchfit/bin"
quietly wine "$home/Scripts/batchfit.exe" check patient

train first wine "$home/python.exe"
train again "$source_dir/build/python/bin/python"
(cd records/*/ && quietly wine "$home/Scripts/batchfit.exe" report '*.jsonl')
rm -r records
train first "$source_dir/build/python/bin/python"
train again wine "$home/python.exe"
