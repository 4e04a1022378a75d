#!/usr/bin/env bash
# earlier.sh COMMIT LIBRARY CC: a release's examples, built against its headers, train on LIBRARY.
set -euxo pipefail
commit=$1 library=$2 cc=$3
here=$(cd "$(dirname "$0")" && pwd)
if ! git -C "$here" cat-file -e "$commit^{commit}"; then
  echo "skipped: this copy lacks the history that has $commit"
  exit 77
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git -C "$here/../.." archive "$commit" include examples docs tests/release/abi.txt cmake | tar -x

# Every function, field and constant is as it was. Only the sizes of structs may differ.
gone=$(grep -vxFf "$here/abi.txt" tests/release/abi.txt | grep -v ': size [0-9]*$' || true)
[[ -z $gone ]]

# The programs link to a stand-in with that release's SONAME, symbols and symbol versions, so they
# ask the loader for just what a program that was built then asks for.
sed -n 's/^[^(]*[ *]\(sw_[a-z_0-9]*\)(.*/void \1(void) {}/p' tests/release/abi.txt >stand_in.c
"$cc" -shared -fPIC stand_in.c -Wl,-soname,"$(head -n 1 tests/release/abi.txt)" \
  -Wl,--version-script=cmake/exports.map -o stand_in.so
build() { "$cc" -std=gnu99 -O1 -Iinclude -Iexamples/common "$@" stand_in.so -lm; }
build examples/quickstart.c -o quickstart
build examples/byte_lm/*.c examples/common/*.c -DPROJECT_FOLDER="\"$work\"" -o byte_lm

LD_LIBRARY_PATH=$(dirname "$library")
export LD_LIBRARY_PATH
[[ $(./quickstart) == "y = 3.00x + 1.00" ]]

checksum() { ./byte_lm --ranks 2 --json "$@" | grep -o '"checksum": *"[^"]*"'; }
straight=$(checksum --steps 4 --stage 3)
[[ $(checksum --steps 4 --stage 2) == "$straight" ]]
[[ $(checksum --steps 2 --stage 3 --save saved) != "$straight" ]]
[[ $(checksum --steps 2 --stage 3 --resume saved) == "$straight" ]]
