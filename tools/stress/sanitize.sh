#!/bin/bash
# Builds in a folder of its own under sanitizers, and runs the C++ tests and then Python there.
#   sanitize.sh address [ARGS of tools.fuzz]        ASan and UBSan, on the random programs
#   sanitize.sh thread [ARGS of tools.stress.soak]  TSan, on the soak
set -euo pipefail
cd "$(dirname "$0")/../.."
kind=${1:-nothing}
build=$PWD/build/$kind

case $kind in
  address)
    sanitizers=address,undefined runtime=libasan.so
    program=(tools.fuzz --count 1000)
    ;;
  thread)
    sanitizers=thread runtime=libtsan.so
    program=(tools.stress.soak --seconds 120 --ways pass lower)
    # TSan cannot see how libgomp's threads wait for each other. The C++ tests have teams of their own.
    export OMP_NUM_THREADS=1
    ;;
  *) echo "Expected address or thread, not $kind" >&2 && exit 2 ;;
esac

cmake -S . -B "$build" -G Ninja -DGLOW_SANITIZE=$sanitizers -DGLOW_BUILD_TESTS=ON \
  -DPython_EXECUTABLE="$PWD/.venv/bin/python" -DLLVM_ROOT="$(realpath build/llvm)" --log-level=WARNING
cmake --build "$build" --parallel "${JOBS:-$(nproc)}" --target glow_tests _native
for part in python/torch_glow/{*.py,_*/}; do ln -sfn "$PWD/${part%/}" "$build/${part%/}"; done

# A sanitizer's dlopen does not search its caller's RUNPATH, where NVRTC has its other half.
builtins=$(find -H "$PWD/.venv" -name 'libnvrtc-builtins.so*' -printf ':%h')
export LD_LIBRARY_PATH=$build$builtins${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export UBSAN_OPTIONS=print_stacktrace=1
# A fork takes more locks than the deadlock detector can follow.
export TSAN_OPTIONS="halt_on_error=1 detect_deadlocks=0 suppressions='$PWD/tools/stress/tsan.supp'"
"$build/glow_tests" --gtest_brief=1

# Python frees little at exit. Exceptions need the C++ library to be there when the sanitizer starts.
ASAN_OPTIONS=detect_leaks=0 TORCH_GLOW_GUARD_PAGES=1 PYTHONPATH=$build/python:$PWD/python \
  LD_PRELOAD="$(${CXX:-c++} -print-file-name=$runtime) libstdc++.so.6" \
  .venv/bin/python -m "${program[@]}" "${@:2}"
