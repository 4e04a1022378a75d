#!/usr/bin/env bash
# install.sh CMAKE BUILD CC: a C99 program outside the checkout trains with the installed libraries.
set -euxo pipefail
cmake=$1 build=$2 cc=$3
trained="y = 3.00x + 1.00"
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$cmake" --install "$build" --prefix "$work/first"
mv first prefix # Nothing may remember where it was installed.
cp "$here/consumer/CMakeLists.txt" "$here/../../examples/quickstart.c" .

"$cmake" -S . -B out -DCMAKE_PREFIX_PATH="$work/prefix" -DCMAKE_C_COMPILER="$cc"
"$cmake" --build out
[[ $(out/with_shardwire) == "$trained" && $(out/with_shardwire_static) == "$trained" ]]

PKG_CONFIG_PATH=$(dirname "$(find "$work/prefix" -name shardwire.pc)")
export PKG_CONFIG_PATH
strict=(-std=c99 -pedantic-errors -Wall -Wextra -Werror)
read -ra flags <<<"$(pkg-config --cflags --libs shardwire)"
"$cc" "${strict[@]}" quickstart.c "${flags[@]}" -o quickstart
[[ $(LD_LIBRARY_PATH=$(pkg-config --variable=libdir shardwire) ./quickstart) == "$trained" ]]
read -ra flags <<<"$(pkg-config --cflags --libs shardwire-static)"
"$cc" "${strict[@]}" quickstart.c "${flags[@]}" -o static
[[ $(./static) == "$trained" && $(ldd static out/with_shardwire_static) != *libshardwire* ]]

for header in prefix/include/shardwire/*.h; do
  "$cc" "${strict[@]}" -Iprefix/include -fsyntax-only -x c "$header"
done
