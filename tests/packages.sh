#!/usr/bin/env bash
# Installs the working tree in each way that docs/install.md offers for Python and Lua, and uses
# the result outside the checkout. tests/installed.sh does the same for CMake.
# shellcheck source=tests/wheels/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/wheels/common.sh"
"$source_dir/scripts/setup" command lua python
python=$source_dir/build/python/bin/python
"$source_dir/scripts/setup-python"

# Runs a command that has to fail, and to say this.
refuses() {
  if "${@:2}" >"$work/log" 2>&1; then fail "${*:2} should have failed"; fi
  grep -qF -- "$1" "$work/log" || fail "no word of $1 in: $(cat "$work/log")"
}
policies=$(basename -s .lua "$source_dir"/scripts/policies/*.lua)

# One pip serves all, since a copy for each environment would take longer than the builds.
install() {
  "$python" -m venv --clear --without-pip env
  pip --python env/bin/python install --no-cache-dir "$@"
}

# PyTorch is borrowed. No compiler or other program is on the path.
check_training() {
  local packages='import site; print(site.getsitepackages()[0])'
  "$python" -c "$packages" >"$(env/bin/python -c "$packages")/pytorch.pth"
  [[ $(env/bin/python -c 'import batchfit; print(batchfit.__file__)') == "$work"/* ]] ||
    fail "another batchfit is in the way"
  rm -rf records
  train first env PATH= env/bin/python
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

# The loader itself tells which files it runs.
check_carried_libraries() {
  LD_DEBUG=libs env/bin/batchfit --version 2>&1 | grep 'calling init: ' >loaded
  grep -q _core.abi3.so loaded || fail "the loader has told nothing"
  if grep -E 'lib(lua|jansson)' loaded; then fail "the wheel loads libraries of the system"; fi
  check_notices env/lib/python3.[0-9][0-9]/site-packages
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
"$source_dir/scripts/release" dist x86_64 >/dev/null
[[ $(echo dist/*.whl) =~ manylinux_2_(1.|2[0-8])_x86_64 ]] || fail "it needs too new a glibc: $(ls dist)"
quietly install dist/*.whl
check_library
check_command
check_carried_libraries
check_training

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
check_training

echo "sdist, without jansson"
CMAKE_ARGS=-DCMAKE_DISABLE_FIND_PACKAGE_jansson=ON quietly install dist/*.tar.gz
check_library
refuses libjansson-dev env/bin/batchfit --help

echo "without Lua"
CMAKE_ARGS=-DCMAKE_DISABLE_FIND_PACKAGE_Lua=ON refuses 'apt-get install liblua5.4-dev' install dist/*.tar.gz

echo "rock"
check_rock
