include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

if(SKBUILD)
  install(TARGETS tensorkeep-cli tensorkeep-h5 DESTINATION "${SKBUILD_SCRIPTS_DIR}")
  # Debian keeps each package's copyright notice in one known place.
  file(STRINGS cmake/debian-packages.txt libraries REGEX "-dev$")
  foreach(library ${libraries})
    file(REAL_PATH "/usr/share/doc/${library}/copyright" notice)
    install(FILES "${notice}" DESTINATION tensorkeep/licenses RENAME "${library}.txt" OPTIONAL)
  endforeach()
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
