include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

if(SKBUILD)
  set_target_properties(tensorkeep-cli PROPERTIES OUTPUT_NAME tensorkeep-native)
  set_target_properties(tensorkeep-launcher PROPERTIES OUTPUT_NAME tensorkeep)
  set_target_properties(_core tensorkeep-cli tensorkeep-h5 PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  # The module and the command look for the HDF5 worker beside themselves.
  install(TARGETS _core tensorkeep-cli tensorkeep-h5 DESTINATION tensorkeep)
  if(APPLE)
    # There the launcher would need the C++ library, which lies in the package.
    install(PROGRAMS src/launcher/tensorkeep DESTINATION "${SKBUILD_SCRIPTS_DIR}")
  else()
    install(TARGETS tensorkeep-launcher DESTINATION "${SKBUILD_SCRIPTS_DIR}")
    # conda-forge's compiler makes every program look for libraries in the environment that built it.
    install(CODE "file(RPATH_REMOVE FILE \"${SKBUILD_SCRIPTS_DIR}/tensorkeep\")")
  endif()
  include(cmake/Notices.cmake)
  return()
endif()

install(TARGETS tensorkeep-cli)
install(TARGETS tensorkeep tensorkeep-search tensorkeep-h5 EXPORT tensorkeepTargets)
install(DIRECTORY include/tensorkeep DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(FILES LICENSE NOTICE DESTINATION "${CMAKE_INSTALL_DOCDIR}")

set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/tensorkeep")
install(EXPORT tensorkeepTargets NAMESPACE tensorkeep:: DESTINATION "${config_dir}")
configure_package_config_file(cmake/tensorkeepConfig.cmake.in tensorkeepConfig.cmake INSTALL_DESTINATION "${config_dir}")
write_basic_package_version_file(tensorkeepConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/tensorkeepConfig.cmake" "${PROJECT_BINARY_DIR}/tensorkeepConfigVersion.cmake"
        DESTINATION "${config_dir}")
