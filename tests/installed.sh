#!/usr/bin/env bash
# Installs a build, and runs the manual's examples against it as an outside project would.
# Usage: installed.sh <build folder>
set -euo pipefail
source_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
build=$(realpath "$1")
cmake --install "$build" --prefix "$work/prefix" >/dev/null
cd "$work"

fail() { echo "$*" && exit 1; }
# Prints the first code block of that language.
example() { awk -v fence="\`\`\`$1" '$0 == fence { on = 1; next } on && /^```/ { exit } on' "$source_dir/$2"; }

library=$(find prefix -name libbatchfit.so)
export PKG_CONFIG_PATH=$work/${library%/*}/pkgconfig LD_LIBRARY_PATH=$work/${library%/*}
for each in "${library%/*}"/*.so; do
  if nm -D --defined-only "$each" | grep -v ' bf_'; then fail "only bf_ names may be exported"; fi
  [[ $(readelf --dynamic "$each") == *"soname: [${each##*/}.0]"* && -e $each.0 ]] ||
    fail "$each lacks its soname"
done
if readelf --dynamic "$library" | grep -i cuda; then fail "the core must not need CUDA"; fi

example c README.md >fit.c
read -ra flags < <(pkg-config --cflags --libs batchfit)
cc -std=c99 -Wall -Wextra -Werror fit.c "${flags[@]}" -o fit
./fit >output 2>&1
example text README.md | diff - output

c++ -Wall -Wextra -Werror -x c++ - "${flags[@]}" -o from_cxx <<'END'
#include <batchfit/batchfit.h>
int main() {
    bf_job job = BF_JOB_INIT;
    bf_result result = BF_RESULT_INIT;
    return bf_step(nullptr, &job, &result) != BF_INVALID_ARGUMENT;
}
END
./from_cxx

example cpp docs/cpp.md >fit.cpp
c++ -std=c++17 -Wall -Wextra -Werror fit.cpp "${flags[@]}" -o fit_cpp
./fit_cpp 2>&1 | diff <(example text docs/cpp.md) -

example c docs/c-guide.md >remedy.c
cc -std=c99 -Wall -Wextra -Werror -c remedy.c -I prefix/include

example cmake docs/c-guide.md >CMakeLists.txt
cmake -S . -B build -DCMAKE_PREFIX_PATH="$work/prefix" >/dev/null
cmake --build build >/dev/null
build/fit 2>&1 | diff - output

example lua README.md >readme.lua
example lua docs/policies.md >manual.lua
for path in readme.lua manual.lua prefix/share/batchfit/policies/*.lua; do
  name=${path#prefix/share/batchfit/policies/}
  [[ $name == "$path" ]] || name=${name%.lua}
  BATCHFIT_POLICY=$name ./fit >policy_output 2>&1 || fail "$name: $(cat policy_output)"
  if grep 'takes over' policy_output; then fail "a hook of $name failed"; fi
  diff <(tail -n 1 output) <(tail -n 1 policy_output)
done

if pkg-config --exists jansson; then
  [[ $(prefix/bin/batchfit --version) == "batchfit $(pkg-config --modversion batchfit)" ]] ||
    fail "the command and the library differ in version"
  prefix/bin/batchfit check manual.lua >/dev/null
fi

module=prefix/lib/lua/5.4/batchfit.so
if [[ -e $build/bindings/lua ]]; then
  [[ $(nm -D --defined-only --format=just-symbols $module) == luaopen_batchfit ]] ||
    fail "the Lua module may export only luaopen_batchfit"
  if readelf --dynamic $module | grep -E 'liblua|libbatchfit'; then
    fail "the Lua module must use the interpreter's Lua, and no other library"
  fi
fi
if [[ -e $module ]] && command -v lua5.4 >/dev/null; then
  LUA_CPATH_5_4='prefix/lib/lua/5.4/?.so' LUA_PATH_5_4='prefix/share/lua/5.4/?.lua' lua5.4 -e \
    'assert(require "batchfit.simulation".new { policy = "manual.lua" }:step { samples = 8 }.slice == 8)'
fi

pkg-config --exists batchfit-cuda || exit 0
{ example cuda README.md && example c docs/cuda.md; } >device.c
cat >>device.c <<'END'
void launch_backward(model *net, void *activations, int64_t first, int64_t count, double weight) {}
int main(void) { return bf_cuda_status(cudaErrorIllegalAddress) != BF_DEVICE_LOST; }
END
read -ra flags < <(pkg-config --cflags --libs batchfit-cuda)
cc -Wall -Werror device.c "${flags[@]}" -Wl,-rpath,"$(pkg-config --variable=cudart_dir batchfit-cuda)" -o device
./device
echo 'add_executable(device device.c)
target_link_libraries(device PRIVATE batchfit::cuda)' >>CMakeLists.txt
cmake --build build >/dev/null
build/device
if command -v nvcc >/dev/null; then nvcc -x cu -c device.c -I prefix/include; fi
