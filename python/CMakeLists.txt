find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
# From Python 3.12 on, a wheel serves all later ones too.
nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS ${binding_sources})
tensorkeep_compile_by_folder(_core)
target_link_libraries(_core PRIVATE tensorkeep-commands)
target_compile_definitions(_core PRIVATE "TENSORKEEP_VERSION=\"${PROJECT_VERSION}\"")
if(NOT APPLE)
  # Old systems have an old C++ library. Ours, like the others, must not meet the copies that TensorFlow or h5py bring.
  target_link_options(_core PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
endif()

if(SKBUILD)
  file(GLOB nanobind_notice "${nanobind_ROOT}/../../nanobind-*.dist-info/licenses/LICENSE")
  install(FILES ${nanobind_notice} DESTINATION tensorkeep/licenses/nanobind)
else()
  # build/PRESET/python is an importable package, made of links to the sources.
  set(package "${CMAKE_CURRENT_BINARY_DIR}/tensorkeep")
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
  file(MAKE_DIRECTORY "${package}")
  file(GLOB python_sources CONFIGURE_DEPENDS tensorkeep/*.py tensorkeep/*.pyi tensorkeep/py.typed)
  foreach(source ${python_sources} "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/tensorkeep-h5")
    cmake_path(GET source FILENAME name)
    file(CREATE_LINK "${source}" "${package}/${name}" SYMBOLIC)
  endforeach()
  file(GENERATE OUTPUT "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/tensorkeep-py"
       CONTENT "#!${Python_EXECUTABLE}\nfrom tensorkeep._main import main\nmain()\n"
       FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
endif()
