#!/usr/bin/env bash
# Installs whatever is missing for one purpose: build, demo, test, lint, bench or accuracy. System
# packages come through apt, and Python's go into .venv. Leaves build/llvm pointing at the LLVM to
# use.
set -euo pipefail
cd "$(dirname "$0")/.."

purpose=${1:?usage: tools/setup.sh build|demo|test|lint|bench|accuracy}
python=${PYTHON3:-python3}
readonly oldest_llvm=19 tested_llvm=22

stop() {
  printf 'setup: %s\n' "$@" >&2
  exit 1
}

as_root() {
  if [[ $EUID == 0 ]]; then "$@"; else sudo "$@"; fi
}

is_installed() {
  [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

update_apt() {
  [[ -v apt_is_updated ]] || as_root apt-get update -qq || echo 'setup: apt-get update failed' >&2
  apt_is_updated=1
}

# Of the package names on standard input, the LLVM that we test with, or else the newest that works.
best_llvm() {
  sed -nE 's/^llvm-([0-9]+)-dev\b.*/\1/p' | sort -n |
    awk -v oldest=$oldest_llvm -v tested=$tested_llvm \
      '$1 >= oldest && best != tested { best = $1 } END { print best }'
}

install_with_apt() {
  local llvm package missing=()
  llvm=$(dpkg-query --show --showformat='${db:Status-Status} ${Package}\n' |
    sed -n 's/^installed //p' | best_llvm)
  if [[ -z $llvm ]]; then
    update_apt
    llvm=$(apt-cache search --names-only '^llvm-[0-9]+-dev$' | best_llvm)
  fi
  [[ -n $llvm ]] || stop "apt offers no LLVM $oldest_llvm or newer." \
    "Add LLVM's own repository (apt.llvm.org), and run this again."

  local packages=("llvm-$llvm-dev" libzstd-dev zlib1g-dev libxxhash-dev libgtest-dev
    libcli11-dev nlohmann-json3-dev g++ cmake ninja-build ccache mold python3-venv python3-dev)
  [[ $purpose != lint ]] || packages+=("clang-format-$llvm" "clang-tidy-$llvm" "libomp-$llvm-dev")
  [[ $purpose != test ]] || packages+=(graphviz qemu-user)
  [[ $purpose != accuracy ]] || packages+=(dataset-fashion-mnist)
  for package in "${packages[@]}"; do
    is_installed "$package" || missing+=("$package")
  done
  if ((${#missing[@]})); then
    echo "setup: installing ${missing[*]}"
    update_apt
    as_root env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null ||
      stop "could not install the system packages. As root, run:" "  apt-get install ${missing[*]}"
  fi
  llvm_prefix=/usr/lib/llvm-$llvm
}

find_without_apt() {
  local version
  version=$(llvm-config --version 2>/dev/null) || version=0
  if ((${version%%.*} < oldest_llvm)) || ! hash c++ cmake ninja; then
    stop "there is no apt here. Install a C++20 compiler, CMake, Ninja, Python's headers, zstd," \
      "zlib, xxHash, GoogleTest, CLI11, nlohmann/json," \
      "and LLVM $oldest_llvm or newer with llvm-config on the PATH."
  fi
  llvm_prefix=$(llvm-config --prefix)
}

install_python_packages() {
  if [[ ! -x .venv/bin/pip ]]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
      stop "Python 3.11 or newer is needed. Install it, and name it in PYTHON3."
    "$python" -m venv .venv || stop "could not create .venv. Install Python's venv module."
    echo 'setup: installing PyTorch into .venv, which takes a few minutes'
  fi
  local requirements
  mapfile -t requirements < <(.venv/bin/python - "$purpose" <<'PYTHON'
import pathlib, runpy, sys, tomllib
config = tomllib.loads(pathlib.Path("pyproject.toml").read_text())
extras = config["project"]["optional-dependencies"].get(sys.argv[1], [])
torch = runpy.run_path("tools/package/pytorch.py")["ANY_TORCH"]
print(torch, *config["tool"]["dynamic-metadata"][0]["others"], *extras, sep="\n")
PYTHON
  )
  # Python compiles what it imports; doing so for all of PyTorch here would double the time.
  .venv/bin/python -m pip install --quiet --no-compile --disable-pip-version-check \
    "${requirements[@]}" ||
    stop "could not install the Python packages. Install these into .venv:" "  ${requirements[*]}"
}

# A parallel make may run several of these, and neither apt nor pip can share its work.
mkdir -p build
exec 9>build/setup.lock
flock 9

if command -v apt-get >/dev/null; then install_with_apt; else find_without_apt; fi
install_python_packages
ln -sfn "$llvm_prefix" build/llvm
