#!/bin/sh
# Installs a build, moves it elsewhere, and uses it as another project would.
# usage: CMAKE=cmake CC=cc check.sh BUILD_DIR LIBDIR
set -eu
here=$(dirname "$0")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

expect() {
  [ "$2" = "$3" ] || { printf '%s: expected\n%s\ngot\n%s\n' "$1" "$3" "$2" >&2; exit 1; }
}

prefix=$scratch/moved
"$CMAKE" --install "$1" --prefix "$scratch/installed" >/dev/null
mv "$scratch/installed" "$prefix"
libdir=$prefix/$2
export PKG_CONFIG_PATH="$libdir/pkgconfig"
version=$(pkg-config --modversion fulmen)

"$CMAKE" -S "$here" -B "$scratch/build" -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
"$CMAKE" --build "$scratch/build" >/dev/null
expect find_package "$("$scratch/build/consumer")" "$version"

"$CC" -std=c11 -Wall -Wextra -Wpedantic -Werror "$here/consumer.c" -o "$scratch/consumer" \
  $(pkg-config --cflags --libs fulmen)
expect pkg-config "$(LD_LIBRARY_PATH=$libdir "$scratch/consumer")" "$version"

dynamic=$(objdump -p "$libdir/libfulmen.so")
expect soname "$(echo "$dynamic" | awk '$1 == "SONAME" { print $2 }')" libfulmen.so.0
expect "CUDA libraries needed to load" "$(echo "$dynamic" | grep 'NEEDED.*libcu')" ""

exported=$(nm -D --defined-only "$libdir/libfulmen.so" | awk '$2 != "A" { print $3 }' | sed 's/@.*//')
declared=$(sed -n 's/^FM_API .*[ *]\(fm_[a-z0-9_]*\)(.*/\1/p' "$prefix"/include/fulmen/*.h)
expect "exported symbols" "$(echo "$exported" | sort)" "$(echo "$declared" | sort)"
echo "Fulmen $version installs, and links through CMake and pkg-config"
