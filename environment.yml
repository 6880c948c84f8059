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
  - libsqlite
  - libutf8proc
  - openssl
  - pcre2
  - rapidjson
  - xxhash
  - zlib
  - zstd
