#!/usr/bin/env bash
# Runs the trainer on small IDX files, whole and damaged. Usage: trainer.sh <trainer>
set -euo pipefail
trainer=$1
# More threads lose much on a busy machine.
export OPENBLAS_NUM_THREADS=1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
data="$work/mes données"

# 1,536 images, and as many labels of 0. That makes 12 steps, enough for each phase of the squeeze.
{ printf '\0\0\10\3\0\0\6\0\0\0\0\34\0\0\0\34' && printf 'ab%.0s' $(seq $((1536 * 392))); } >"$work/images"
{ printf '\0\0\10\1\0\0\6\0' && head -c 1536 /dev/zero; } >"$work/labels"

write_files() {
  rm -rf "$data" && mkdir "$data"
  for part in train t10k; do
    cp "$work/images" "$data/$part-images-idx3-ubyte"
    cp "$work/labels" "$data/$part-labels-idx1-ubyte"
  done
}

# Runs the trainer, checks its status and last line, and makes the files whole again.
expect() {
  local status=0
  "$trainer" "$data" >"$work/output" 2>&1 || status=$?
  if ((status != $1)) || ! tail -n 1 "$work/output" | grep -qE "$2"; then
    echo "expected status $1 and '$2', but got status $status and:" && cat "$work/output"
    exit 1
  fi
  write_files
}

overwrite() { printf '%b' "$3" | dd of="$1" bs=1 seek="$2" conv=notrunc status=none; }

images=$data/train-images-idx3-ubyte
labels=$data/t10k-labels-idx1-ubyte
write_files
gzip "$images"
BATCHFIT_JOURNAL=$work/run.jsonl expect 0 '^[1-9][0-9]* faults recovered, 0 samples lost, test accuracy 1.0000$'
"$(dirname "${BASH_SOURCE[0]}")/came_and_went.sh" recompute "$work/run.jsonl"

# Slices alone do not get through the squeeze.
BATCHFIT_REMEDIES=none BATCHFIT_MAX_WAIT_SECONDS=0 expect 1 '^stopped at step 5: '

truncate -s 5000 "$images"
expect 1 'train-images-idx3-ubyte: the file is truncated'
truncate -s 0 "$labels"
expect 1 't10k-labels-idx1-ubyte: the file is truncated'
gzip "$images"
truncate -s -4 "$images.gz"
expect 1 'ubyte.gz: the file is truncated'
rm "$labels"
expect 1 't10k-labels-idx1-ubyte.gz: No such file'
cp "$labels" "$images"
expect 1 'not an IDX file of images'
echo >>"$labels"
expect 1 'longer than its header'
overwrite "$images" 4 '\0177'
expect 1 '1,000,000 images'
overwrite "$labels" 7 '\01'
expect 1 'one label for each image'
overwrite "$labels" 20 '\012'
expect 1 'a label is not from 0 to 9'

# A batch that is skipped is a batch that is lost.
echo 'return { on_oom = function(step) return step.name == "train" and "skip" end }' >"$work/skip.lua"
BATCHFIT_POLICY=$work/skip.lua expect 0 ' [1-9][0-9]* samples lost'
