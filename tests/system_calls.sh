#!/usr/bin/env bash
# Checks that outside runtime/system, the library calls only itself, Lua and the parts of the C
# library that need no operating system. The command may also use jansson and standard C's I/O.
# Usage: system_calls.sh <the library as a static archive> [the command as one]
set -euo pipefail
source_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

own='bf_.*|lua(L|open)?_.*'
pure='(m|c|re)alloc|free|bcmp|(mem|str)[a-z]+|v?snprintf|llabs|qsort|bsearch|__errno_location'
maths='(ceil|exp2?|fabs|floor|fmax|fmin|fmod|log|log2|log10|l*round|modf|pow|sqrt|trunc)f?'
compilers='_GLOBAL_OFFSET_TABLE_|__(asan|ubsan|cpu|stack_chk|ctype|isoc..)_.*|__[a-z]+_chk'
standard_io='f(close|error|flush|open|printf|putc|puts|write)|printf|put(c|char|s)|std(err|out)'
system=$(cd "$source_dir/runtime/system" && printf '%s|' *.c)

refuse_calls_but() {
  grep -vE ":(${system%|})\.o: | ($own|$pure|$maths|$compilers|$1)$" || return 0
  echo "these calls belong in runtime/system, unless they need no operating system"
  return 1
}

calls=$(nm --print-file-name --undefined-only "$1")
grep -q ' nanosleep$' <<<"$calls" || { echo "found no calls in $1" && exit 1; }
refuse_calls_but "$own" <<<"$calls"
(($# > 1)) || exit 0
defined=$(nm --defined-only --extern-only "$2" | awk 'NF == 3 { printf "%s|", $3 }')
nm --print-file-name --undefined-only "$2" |
  refuse_calls_but "${defined}trace_.*|hindsight_.*|json_.*|$standard_io|exit|gmtime|toupper"
