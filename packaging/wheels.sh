#!/usr/bin/env bash
# Writes the source archive into dist/, builds this machine's wheels from it, and tries them.
set -euo pipefail
cd "$(dirname "$0")/.."
. packaging/conda.sh

[ "$(uname -s)" = Linux ] || { echo "This builds Linux's wheels. For macOS's, run cibuildwheel." >&2; exit 2; }
conda_tool >/dev/null || { echo "The wheels are built with conda-forge's compiler: install micromamba, mamba or conda." >&2; exit 2; }

work=$PWD/build/wheel
# The last one's wheel is for all later Pythons too.
pythons=(3.10 3.11 3.12)
newest_python=3.14
packaging/wheel-environment.sh "$work/libraries"
conda_install "$work/actionlint" actionlint shellcheck
for version in "${pythons[@]}" $newest_python; do conda_install "$work/python$version" "python=$version" pip; done
[ -d "$work/tools" ] || "$work/python3.12/bin/python" -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet -r packaging/requirements.txt
export PATH="$work/libraries/bin:$work/tools/bin:$PATH" CXX="$work/libraries/bin/c++"
# An active environment's would lead to its own libraries.
unset CXXFLAGS CPPFLAGS LDFLAGS CMAKE_ARGS CMAKE_PREFIX_PATH PKG_CONFIG_PATH CONDA_PREFIX

rm -rf "$work/source" "$work/built" dist/tensorkeep-*
"$work/tools/bin/python" -m build --quiet --sdist --outdir dist
mkdir "$work/source"
tar -xf dist/tensorkeep-*.tar.gz -C "$work/source" --strip-components 1
for version in "${pythons[@]}"; do
  echo "Building for Python $version" >&2
  "$work/python$version/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$work/built" \
    --config-settings "build-dir=build/$version" "$work/source"
done
LD_LIBRARY_PATH="$work/libraries/lib" auditwheel repair --plat "manylinux_2_28_$(uname -m)" --only-plat \
  --wheel-dir dist "$work"/built/*.whl 2>"$work/auditwheel.log" || { cat "$work/auditwheel.log" >&2; exit 1; }

"$work/tools/bin/python" packaging/check_wheels.py dist/*.whl

# try_wheel VERSION NUMPY: in a new environment, outside the checkout.
try_wheel() {
  local folder
  folder=$(mktemp -d)
  "$work/python$1/bin/python" -m venv "$folder"
  "$folder/bin/pip" install --quiet --only-binary :all: "$2" ml_dtypes tqdm
  "$folder/bin/pip" install --quiet --no-index --find-links dist tensorkeep
  "$folder/bin/python" packaging/try_installed.py
  rm -rf "$folder"
}
try_wheel 3.10 "numpy==1.24.*"
try_wheel 3.12 numpy
try_wheel $newest_python numpy

# Beside the frameworks, which bring their own copies of our libraries. `./dev test` installs them.
if frameworks=$(dirname .venv/lib/python*/site-packages/tensorflow) && [ -d "$frameworks/tensorflow" ]; then
  folder=$(mktemp -d)
  .venv/bin/python -m venv "$folder"
  echo "$PWD/$frameworks" >"$(echo "$folder"/lib/python*/site-packages)/frameworks.pth"
  "$folder/bin/pip" install --quiet --no-index --no-deps --find-links dist tensorkeep
  "$folder/bin/python" packaging/try_installed.py torch tensorflow h5py
  "$folder/bin/python" packaging/try_installed.py tensorkeep._core h5py tensorflow torch
  rm -rf "$folder"
else
  echo "The wheels were not tried beside PyTorch, TensorFlow and h5py: \`./dev test\` installs those." >&2
fi

PATH="$work/actionlint/bin:$PATH" actionlint
ls -lh dist
