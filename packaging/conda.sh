# Functions over whichever of micromamba, mamba and conda is installed. Other scripts source this.

conda_tool() {
  local name
  # Where one is only a shell function, a variable names the program.
  for name in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
    command -v "$name" && return
  done
  return 1
}

# conda_install PREFIX PACKAGE...: makes the environment if there is none, and does nothing if it has them from before.
conda_install() {
  local prefix=$1 action=install
  shift
  ! grep -qsxF "$*" "$prefix/asked-for" || return 0
  [ -d "$prefix/conda-meta" ] || action=create
  echo "Installing from conda-forge into $prefix: $*" >&2
  "$(conda_tool)" "$action" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2
  echo "$*" >>"$prefix/asked-for"
}
