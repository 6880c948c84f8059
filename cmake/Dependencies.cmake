# Finds the third-party libraries with pkg-config: static where there is an archive, as then programs start sooner.
# Sets TENSORKEEP_LIBRARIES, TENSORKEEP_HDF5_LIBRARIES and TENSORKEEP_INCLUDES.

set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
find_package(PkgConfig)

set(missing "")
list(PREPEND CMAKE_FIND_LIBRARY_SUFFIXES .a)

set(headers_only eigen3 fmt libxxhash RapidJSON)
foreach(package ${headers_only} libcrypto libpcre2-8 libutf8proc libzstd sqlite3 zlib)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(${package} QUIET ${package})
  endif()
  if(NOT ${package}_FOUND)
    list(APPEND missing ${package})
  elseif(NOT package IN_LIST headers_only)
    list(APPEND TENSORKEEP_LIBRARIES ${${package}_LINK_LIBRARIES})
  endif()
  list(APPEND TENSORKEEP_INCLUDES ${${package}_INCLUDE_DIRS} ${${package}_INCLUDEDIR})
endforeach()

# Not every build of HDF5 describes itself to pkg-config, and none says what its archive needs.
if(PKG_CONFIG_FOUND)
  pkg_search_module(hdf5 QUIET hdf5-serial hdf5)
endif()
find_path(TENSORKEEP_HDF5_INCLUDE hdf5.h HINTS ${hdf5_INCLUDE_DIRS} ${zlib_INCLUDEDIR})
list(APPEND TENSORKEEP_INCLUDES ${TENSORKEEP_HDF5_INCLUDE})
foreach(name hdf5 sz aec)
  find_library(TENSORKEEP_LIBRARY_${name} ${name} HINTS ${hdf5_LIBRARY_DIRS} ${zlib_LIBDIR})
  list(APPEND TENSORKEEP_HDF5_LIBRARIES ${TENSORKEEP_LIBRARY_${name}})
  if(NOT TENSORKEEP_LIBRARY_${name})
    list(APPEND missing ${name})
  endif()
endforeach()
list(APPEND TENSORKEEP_HDF5_LIBRARIES ${zlib_LINK_LIBRARIES})
list(POP_FRONT CMAKE_FIND_LIBRARY_SUFFIXES)
list(REMOVE_DUPLICATES TENSORKEEP_INCLUDES)

if(missing)
  file(STRINGS "${PROJECT_SOURCE_DIR}/cmake/debian-packages.txt" packages)
  list(JOIN packages " " packages)
  list(JOIN missing ", " missing)
  message(FATAL_ERROR "Not found: ${missing}. On Debian or Ubuntu, run:\n  sudo apt-get install ${packages}\n"
                      "Elsewhere, or without root, work in the conda environment that environment.yml describes.")
endif()
