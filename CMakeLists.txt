cmake_minimum_required(VERSION 3.22)
project(tensorkeep VERSION 0.2.0 LANGUAGES CXX)

option(TENSORKEEP_PYTHON "Build the Python module" OFF)
option(TENSORKEEP_TESTS "Build the C++ tests" OFF)
option(TENSORKEEP_FUZZ "Build the libFuzzer targets (needs Clang)" OFF)
option(TENSORKEEP_UNITY "Compile each folder as one unit" ON)
set(TENSORKEEP_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# conda-forge's are not on the PATH under these names, but its compiler knows them.
foreach(tool ar ranlib strip)
  string(TOUPPER "CMAKE_${tool}" variable)
  if(NOT ${variable} OR ${variable} STREQUAL ":")
    execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-prog-name=${tool} OUTPUT_VARIABLE ${variable} OUTPUT_STRIP_TRAILING_WHITESPACE)
  endif()
endforeach()

find_program(CCACHE ccache)
if(CCACHE)
  # With a base directory, builds of the same source in different folders share their results.
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${CCACHE}")
endif()

include(cmake/Dependencies.cmake)
include_directories(SYSTEM ${TENSORKEEP_INCLUDES})
# The private headers. The public ones come with the library's target.
include_directories(src)

# Fused multiply-adds would make averages depend on the processor.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off -ffunction-sections)
# GCC 12 warns falsely about std::string's operator+, and takes the files of a folder's unit for headers.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict;-Wno-subobject-linkage>")
if(APPLE)
  set(platform_source src/core/platform_macos.cpp)
  add_link_options(LINKER:-dead_strip LINKER:-dead_strip_dylibs)
  # The C++ library is conda-forge's, as the system's has no from_chars for floats before macOS 26.
  add_compile_definitions(_LIBCPP_DISABLE_AVAILABILITY)
else()
  set(platform_source src/core/platform_linux.cpp)
  add_link_options(LINKER:--gc-sections LINKER:--as-needed)
endif()
if(TENSORKEEP_SANITIZE)
  add_compile_options(-fsanitize=${TENSORKEEP_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TENSORKEEP_SANITIZE})
elseif(NOT APPLE)
  set(static_runtime -static-libstdc++ -static-libgcc)
endif()

# A folder is compiled as one unit, which takes a third of the time. So private names are unique within a folder.
function(tensorkeep_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TENSORKEEP_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${group}")
  endforeach()
endfunction()

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" src/*.cpp)
list(FILTER library_sources EXCLUDE REGEX "^src/(inference/|frontend/cli/|h5_worker/|launcher/|core/platform_)")
list(APPEND library_sources ${platform_source})
list(TRANSFORM library_sources PREPEND "${PROJECT_SOURCE_DIR}/")
file(GLOB_RECURSE search_sources CONFIGURE_DEPENDS src/inference/*.cpp)
add_library(tensorkeep STATIC ${library_sources})
add_library(tensorkeep::tensorkeep ALIAS tensorkeep)
target_compile_features(tensorkeep PUBLIC cxx_std_20)
target_include_directories(tensorkeep PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")
target_link_libraries(tensorkeep PRIVATE ${TENSORKEEP_LIBRARIES} Threads::Threads ${CMAKE_DL_LIBS})
include(cmake/ReportAssets.cmake)
# A program that only keeps checkpoints links none of this.
add_library(tensorkeep-search STATIC ${search_sources})
add_library(tensorkeep::search ALIAS tensorkeep-search)
set_target_properties(tensorkeep-search PROPERTIES EXPORT_NAME search)
target_link_libraries(tensorkeep-search PUBLIC tensorkeep)
file(GLOB lane_sources src/inference/audio/fbank.cpp src/inference/audio/griffin_lim.cpp src/inference/audio/lane_fft.cpp)
set_source_files_properties(${lane_sources} PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno")

# The loops over elements. Without the second flag GCC will not vectorise their selects; it changes no result.
file(GLOB vector_sources src/core/numbers.cpp src/ops/statistics.cpp src/ops/largest_updates.cpp src/ops/low_rank.cpp
     src/ops/merge_methods.cpp src/inference/search/scores.cpp)
set_source_files_properties(${vector_sources} PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set_source_files_properties(src/io/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
endif()
# The first two include a library in a way of their own. Eigen takes long to compile, and should not hold up its folder.
set_source_files_properties(src/core/text.cpp src/io/hash_avx2.cpp src/ops/truncate.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

file(GLOB command_sources CONFIGURE_DEPENDS src/frontend/cli/*.cpp)
list(FILTER command_sources EXCLUDE REGEX "/main\\.cpp$")
add_library(tensorkeep-commands STATIC ${command_sources})
target_link_libraries(tensorkeep-commands PUBLIC tensorkeep-search)
set_source_files_properties(src/frontend/cli/command_line.cpp PROPERTIES COMPILE_DEFINITIONS "TENSORKEEP_VERSION=\"${PROJECT_VERSION}\"")

add_executable(tensorkeep-cli src/frontend/cli/main.cpp)
set_target_properties(tensorkeep-cli PROPERTIES OUTPUT_NAME tensorkeep)
target_link_libraries(tensorkeep-cli PRIVATE tensorkeep-commands ${static_runtime})

file(GLOB worker_sources CONFIGURE_DEPENDS src/h5_worker/*.cpp)
add_executable(tensorkeep-h5 ${worker_sources})
target_link_libraries(tensorkeep-h5 PRIVATE tensorkeep ${TENSORKEEP_HDF5_LIBRARIES} ${CMAKE_DL_LIBS} ${static_runtime})

# It links no shared library of ours, so that a wheel can keep it as it is.
add_executable(tensorkeep-launcher src/launcher/main.cpp src/core/text.cpp ${platform_source})
target_include_directories(tensorkeep-launcher PRIVATE include)
target_link_libraries(tensorkeep-launcher PRIVATE ${CMAKE_DL_LIBS} ${static_runtime})

foreach(target tensorkeep tensorkeep-search tensorkeep-commands tensorkeep-h5)
  tensorkeep_compile_by_folder(${target})
endforeach()

if(TENSORKEEP_PYTHON)
  add_subdirectory(python)
endif()
if(TENSORKEEP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_executable(tensorkeep-receipts EXCLUDE_FROM_ALL benchmarks/receipts.cpp)
  target_link_libraries(tensorkeep-receipts PRIVATE tensorkeep)
endif()
if(TENSORKEEP_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
include(cmake/Install.cmake)
