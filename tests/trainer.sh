#!/usr/bin/env bash
# Runs the trainer on small IDX files, whole and damaged. Usage: trainer.sh <trainer>
set -euo pipefail
trainer=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
data="$work/mes données"

# 512 images, and 512 labels of 0.
write_files() {
  rm -rf "$data" && mkdir "$data"
  for part in train t10k; do
    { printf '\0\0\10\3\0\0\2\0\0\0\0\34\0\0\0\34' && printf 'ab%.0s' $(seq $((512 * 392))); } \
      >"$data/$part-images-idx3-ubyte"
    { printf '\0\0\10\1\0\0\2\0' && head -c 512 /dev/zero; } >"$data/$part-labels-idx1-ubyte"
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
expect 0 '^[1-9][0-9]* faults recovered, 0 samples lost, test accuracy 1.0000$'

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
