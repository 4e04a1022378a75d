#!/usr/bin/env bash
# layers.sh CHECKER: the project passes the check of its layers, and a tree that breaks them fails.
set -euxo pipefail
"$1"

tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
mkdir -p "$tree"/src/{comm,reduce}
echo '#include "reduce/bucket.hpp"' >"$tree/src/comm/call.hpp"
echo '#include <cuda_runtime.h>' >"$tree/src/reduce/bucket.hpp"
if faults=$("$1" "$tree"); then exit 1; fi
[[ $faults == *"call.hpp: includes reduce/bucket.hpp"*"bucket.hpp: includes cuda_runtime.h"* ]]
