#!/usr/bin/env bash
# Runs the C++ kernels' tests with AddressSanitizer and UBSan, in a copy of the tree. Usage: sanitize.sh PYTHON [ARGS]
set -euo pipefail
python=$(realpath --no-symlinks "$(command -v "$1")")
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cd "$(dirname "$0")/.."
cp -a LICENSE README.md pyproject.toml setup.py csrc kernels maskedrl tests "$copy"
cd "$copy"
unset MASKEDRL_BUILD_DIR
rm -f maskedrl/*.so csrc/cuda/*.cu csrc/bindings/cuda.cpp

CXX="g++ -fsanitize=address,undefined -fno-sanitize-recover=all" "$python" setup.py --quiet build_ext --inplace > build.log 2>&1
test -f maskedrl/_cpu.*.so || { cat build.log; exit 1; }

# Python itself is not instrumented, so the runtime is loaded first, with libstdc++ for it to see exceptions.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
  "$python" -m pytest -q --capture=sys -k "not compil" tests/ops tests/optim "${@:2}"
