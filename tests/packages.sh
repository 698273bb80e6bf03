#!/usr/bin/env bash
# Installs the working tree in each way that docs/install.md offers for Python and Lua, and uses
# the result outside the checkout. tests/installed.sh does the same for CMake.
set -euo pipefail
source_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$source_dir/scripts/setup" command lua python
unset "${!BATCHFIT_@}" "${!LUA_@}" PYTHONPATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() { echo "$*" >&2 && exit 1; }
quietly() { "$@" >"$work/log" 2>&1 || fail "$(cat "$work/log")"; }
# Runs a command that has to fail, and to say this.
refuses() {
  if "${@:2}" >"$work/log" 2>&1; then fail "${*:2} should have failed"; fi
  grep -qF -- "$1" "$work/log" || fail "no word of $1 in: $(cat "$work/log")"
}
policies=$(basename -s .lua "$source_dir"/scripts/policies/*.lua)

# One pip serves all, since a copy for each environment would take longer than the builds.
install() {
  python3 -m venv --clear --without-pip env
  "$source_dir/build/release/bin/python" -m pip --python env/bin/python install --no-cache-dir "$@"
}

check_library() {
  env/bin/python - "$policies" <<'END'
import sys
from batchfit import _core
for policy in sys.argv[1].split():
    _core.Machine([b"policy=" + policy.encode()], [], [], 0, 1)
END
}

check_command() {
  quietly env/bin/batchfit options
  for policy in $policies; do grep -q "$policy" log || fail "the command lacks $policy"; done
  quietly env/bin/batchfit check powers_of_two
  quietly env/bin/python -m batchfit report "$source_dir/tests/fuzz/seeds/journal/night.jsonl"
  refuses "did you mean 'report'" env/bin/batchfit repord
}

# The loader itself tells which files it runs. Each process loads Lua, and the command jansson too.
check_carried_libraries() {
  LD_DEBUG=libs env/bin/batchfit --version 2>&1 | grep -E 'calling init: .*lib(lua|jansson)' >loaded
  if grep -v /batchfit.libs/ loaded; then fail "the wheel loads libraries of the system"; fi
  [[ $(wc -l <loaded) == 3 ]] || fail "the wheel loads: $(cat loaded)"
  local notices=(env/lib/*/site-packages/batchfit-*.dist-info/licenses)
  grep -rq PUC-Rio "${notices[0]}" || fail "the wheel lacks Lua's notice"
  grep -rq 'Petri Lehtinen' "${notices[0]}" || fail "the wheel lacks jansson's notice"
}

check_rock() {
  (cd clone && quietly luarocks --lua-version 5.4 --tree "$work/rocks" make)
  eval "$(luarocks --lua-version 5.4 --tree "$work/rocks" path)"
  lua5.4 -e 'local run = require "batchfit.simulation".new { policy = "powers_of_two" }
             assert(run:step { samples = 3000 }.slices == 4)'
  if find rocks -name 'libbatchfit*' | grep .; then fail "the rock must hold the module alone"; fi
}

# With no apt-get either, a script can only say what is missing. It must say all of it at once.
check_advice() {
  mkdir bare
  ln -s "$(command -v bash)" "$(command -v dirname)" bare
  local run=(env PATH="$work/bare")
  refuses "apt-get install build-essential" "${run[@]}" "$source_dir/scripts/test"
  grep -q 'liblua5.4-dev.*libcmocka-dev.*python3-venv' log || fail "the advice is partial: $(cat log)"
  [[ $(wc -l <log) == 2 ]] || fail "the advice is buried: $(cat log)"
  for script in demo fuzz setup test; do
    refuses "usage: scripts/$script" "${run[@]}" "$source_dir/scripts/$script" --help
  done
}

echo "without any tools"
check_advice

echo "release wheel"
"$source_dir/scripts/release" dist >/dev/null
quietly install dist/*.whl
check_library
check_command
check_carried_libraries

# The other builds differ in how the sources get there, which needs no optimiser to show.
export SKBUILD_CMAKE_BUILD_TYPE=None

echo "git URL"
git init --quiet clone
git -C "$source_dir" ls-files -z --cached --others --exclude-standard |
  tar -C "$source_dir" --null --ignore-failed-read -T - -c | tar -C clone -x
git -C clone add --all
git -C clone -c user.name=test -c user.email=test -c commit.gpgsign=false commit --quiet -m test
quietly install "git+file://$work/clone"
check_library
check_command

echo "sdist, without jansson"
PKG_CONFIG_LIBDIR=$work/nothing PKG_CONFIG_PATH='' quietly install dist/*.tar.gz
check_library
refuses libjansson-dev env/bin/batchfit --help

echo "without Lua"
refuses liblua5.4-dev cmake -S clone -B no_lua -DCMAKE_DISABLE_FIND_PACKAGE_Lua=ON

echo "rock"
check_rock
