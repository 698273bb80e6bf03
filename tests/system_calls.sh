#!/usr/bin/env bash
# Checks that outside runtime/system, the library calls only itself, Lua and the parts of the C
# library that need no operating system.
# Usage: system_calls.sh <the library as a static archive>
set -euo pipefail
source_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

own='bf_.*|lua(L|open)?_.*'
pure='(m|c|re|aligned_)alloc|free|bcmp|(mem|str)[a-z]+|v?snprintf|qsort|bsearch|__errno_location'
maths='(ceil|exp|fabs|floor|fmax|fmin|fmod|log|log2|log10|l*round|modf|pow|sqrt|trunc)f?'
compilers='_GLOBAL_OFFSET_TABLE_|__(asan|ubsan|cpu|stack_chk)_.*|__(mem|str|v?snprintf).*_chk'
system=$(cd "$source_dir/runtime/system" && printf '%s|' *.c)

calls=$(nm --print-file-name --undefined-only "$1")
grep -q ' nanosleep$' <<<"$calls" || { echo "found no calls in $1" && exit 1; }
if grep -vE ":(${system%|})\.o: | ($own|$pure|$maths|$compilers)$" <<<"$calls"; then
  echo "these calls belong in runtime/system, unless they need no operating system"
  exit 1
fi
