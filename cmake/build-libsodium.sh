#!/bin/sh
# build-libsodium.sh SOURCE ARCHIVE MAKE [SETTING...]: builds it as its makers support, with its own
# configure script. That refuses a path with spaces, so it runs in a temporary folder.
set -eu
source=$1 archive=$2 make=$3
shift 3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -pR "$source/." "$work"
cd "$work"

# Only the start of a job calls it, so it needs no fast code.
./configure --quiet --enable-minimal --disable-shared --disable-asm --disable-dependency-tracking \
  --disable-pie --with-pic "$@"
"$make" --silent -j2 -C src/libsodium LIBTOOLFLAGS=--no-warnings >/dev/null
version=src/libsodium/include/sodium/version.h
cp $version "$source/$version"
cp src/libsodium/.libs/libsodium.a "$archive"
