#!/usr/bin/env bash
# Installs into the folder $1 the compiler and the libraries that wheels are built with, on any of their platforms.
set -euo pipefail
. "$(dirname "$0")/conda.sh"

case "$(uname -sm)" in
  "Linux x86_64") compiler=(gxx=14 sysroot_linux-64=2.28) ;;
  "Linux aarch64") compiler=(gxx=14 sysroot_linux-aarch64=2.28) ;;
  *) compiler=("cxx-compiler>=2" "libcxx>=20") ;;
esac
# The shared HDF5 would bring curl and thirty others. SQLite's builds from number 100 on do without ICU.
conda_install "$1" "${compiler[@]}" cmake ninja pkg-config ccache eigen fmt hdf5-static libaec libopenssl-static \
  "libsqlite=*=*_10*" libutf8proc pcre2-static rapidjson xxhash zlib zstd-static
