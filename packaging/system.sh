# Installs compilers, libraries and programs: with apt where it can, and otherwise from conda-forge into build/conda.
# `dev` sources this, after conda.sh.

conda_prefix=$PWD/build/conda

missing_from_apt() {
  local package
  for package in "$@"; do
    dpkg-query -W -f='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || echo "$package"
  done
}

apt_install() {
  local missing sudo=
  missing=$(missing_from_apt "$@")
  [ -n "$missing" ] || return 0
  [ "$(id -u)" -eq 0 ] || sudo=sudo
  $sudo apt-get update -qq
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
}

# source_of PACKAGE...: "apt" or "conda", for a command that would need these of Debian's.
source_of() {
  if [ -n "${TENSORKEEP_PACKAGES:-}" ]; then
    echo "$TENSORKEEP_PACKAGES"
  elif [ -d "$conda_prefix/conda-meta" ]; then
    echo conda
  elif command -v apt-get >/dev/null && { [ "$(id -u)" -eq 0 ] || [ -z "$(missing_from_apt "$@")" ] || sudo -n true 2>/dev/null; }; then
    echo apt
  elif conda_tool >/dev/null; then
    echo conda
  elif command -v apt-get >/dev/null && command -v sudo >/dev/null; then
    echo "This needs sudo for apt. Without it, install micromamba, mamba or conda, and run this again." >&2
    echo apt
  fi
}

# install_packages "DEBIAN'S..." "CONDA-FORGE'S...": these, and all that the build needs.
install_packages() {
  local debian
  debian="$(cat cmake/debian-packages.txt) ccache $1"
  package_source=$(source_of $debian)
  case $package_source in
    apt) apt_install $debian ;;
    conda) use_conda $(sed -n '/^dependencies:/,$s/^  - //p' environment.yml) $2 ;;
    *)
      echo "This needs apt with root or sudo, or else micromamba, mamba or conda on the PATH. Those need no root:" >&2
      echo "  https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2
      exit 2
      ;;
  esac
  # A build remembers its compiler and its libraries, and an environment its Python.
  if [ "$(cat build/packages-from 2>/dev/null || echo "$package_source")" != "$package_source" ]; then
    echo "Packages now come from $package_source, so the builds and .venv are made anew." >&2
    rm -rf build/release build/sanitize build/threads .venv
  fi
  mkdir -p build
  echo "$package_source" >build/packages-from
}

use_conda() {
  conda_tool >/dev/null || { echo "There is no micromamba, mamba or conda on the PATH." >&2; exit 2; }
  conda_install "$conda_prefix" "$@"
  export PATH="$conda_prefix/bin:$PATH" CXX="$conda_prefix/bin/c++" CMAKE_PREFIX_PATH="$conda_prefix"
  if [ "$(uname -s)" = Darwin ]; then
    SDKROOT=$(xcrun --show-sdk-path)
    export SDKROOT CXX="$conda_prefix/bin/clang++"
  fi
  # Another environment's would lead to its own libraries.
  unset CXXFLAGS CPPFLAGS LDFLAGS PKG_CONFIG_PATH
}

install_for_build() { install_packages "" ""; }

install_for_tests() { install_packages "python3-dev python3-venv libgtest-dev git time" "gtest time"; }

install_for_all_tests() {
  local node=
  command -v npm >/dev/null || node="nodejs npm"
  install_packages "python3-dev python3-venv libgtest-dev git chromium zsh libfst-tools espeak-ng time $node" \
    "gtest zsh openfst time nodejs"
}

# Prints the programs that tests use, that conda-forge lacks, and that the machine lacks too.
programs_not_to_be_had() {
  local program
  for program in chromium espeak-ng; do
    [ "$package_source" = apt ] || command -v $program >/dev/null || echo $program
  done
}
