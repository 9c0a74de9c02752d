#!/usr/bin/env bash
# Builds the CPU operators with ASan and UBSan in a copy of the tree, and tests them there.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "${1:-python}")
[[ $python = /* ]] || python=$PWD/$python
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$copy"
cd "$copy"

flags="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv"
TORCH_EXT_CPU_ONLY=1 TORCH_EXT_CXXFLAGS="$flags -O1" LDFLAGS=$flags \
  "$python" setup.py --quiet build_ext --inplace
# Python is not instrumented, so ASan must come first, and libstdc++ with it for exceptions.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 CUDA_VISIBLE_DEVICES="" "$python" -m pytest -q --capture=sys \
  tests/ops/test_{segment_errors,segment_reduce,reduce,splitk_reduce,properties,gemm_errors}.py \
  tests/ops/test_gather_{errors,reduce,autograd,cache}.py
