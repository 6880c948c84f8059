# All that the build needs, without root. `./dev` uses it by itself where it cannot use apt.
name: tensorkeep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - git
  - cxx-compiler>=2
  - cmake>=3.22
  - ninja
  - pkg-config
  - ccache
  - eigen
  - fmt
  - hdf5
  - libaec
  # Builds from number 100 on do without ICU, which cannot be loaded once PyTorch has loaded an older C++ library.
  - libsqlite=*=*_10*
  - libutf8proc
  - openssl
  - pcre2
  - rapidjson
  - xxhash
  - zlib
  - zstd
