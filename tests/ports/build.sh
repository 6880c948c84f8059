#!/usr/bin/env bash
# Cross-builds into build/arm and build/macos, with Debian's libraries for Arm, which are unpacked and not installed.
set -euo pipefail
cd "$(dirname "$0")/../.."

sysroot=$PWD/build/arm-libraries
packages="$(grep -- '-dev$' cmake/debian-packages.txt) libgtest-dev googletest"
if [ "$(cat "$sysroot/asked-for" 2>/dev/null)" != "$packages" ]; then
  rm -rf "$sysroot"
  mkdir -p "$sysroot/lists/partial"
  apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 "-oDir::State::Lists=$sysroot/lists"
    -oDir::Cache::pkgcache= -oDir::Cache::srcpkgcache= -oDir::State::status=/dev/null -oAPT::Sandbox::User=root)
  "${apt[@]}" update
  (cd "$sysroot" && "${apt[@]}" download $packages && for package in *.deb; do dpkg -x "$package" .; done)
  cp -r "$sysroot"/usr/include/aarch64-linux-gnu/* "$sysroot/usr/include"
  # HDF5's headers were configured for Linux, and ask for this one of glibc's. macOS does without it.
  mkdir "$sysroot/for-macos" && touch "$sysroot/for-macos/features.h"
  echo "$packages" >"$sysroot/asked-for"
fi
export PKG_CONFIG_SYSROOT_DIR=$sysroot
export PKG_CONFIG_LIBDIR=$sysroot/usr/lib/aarch64-linux-gnu/pkgconfig:$sysroot/usr/share/pkgconfig

cmake --preset arm --log-level=WARNING >/dev/null
cmake --build --preset arm
cmake --preset macos --log-level=WARNING -DCMAKE_CXX_FLAGS="-idirafter $sysroot/for-macos" >/dev/null
cmake --build --preset macos
