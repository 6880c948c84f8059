find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(tensorkeep-tests ${test_sources} ../fuzz/targets.cpp)
tensorkeep_compile_by_folder(tensorkeep-tests)
target_link_libraries(tensorkeep-tests PRIVATE tensorkeep-search GTest::gtest_main)
target_compile_definitions(tensorkeep-tests PRIVATE "TENSORKEEP_FUZZ_FINDINGS=\"${PROJECT_SOURCE_DIR}/tests/fuzz/findings\"")
# The tests themselves need no speed, and compile several times faster so.
target_compile_options(tensorkeep-tests PRIVATE -O0)
add_dependencies(tensorkeep-tests tensorkeep-h5)

add_test(NAME library COMMAND tensorkeep-tests)
foreach(level portable avx2)
  add_test(NAME simd-${level} COMMAND tensorkeep-tests --gtest_filter=Numbers*:Crc*:Mean*)
  set_tests_properties(simd-${level} PROPERTIES ENVIRONMENT TENSORKEEP_SIMD=${level})
endforeach()
