add_executable(tensorkeep-fuzz main.cpp targets.cpp)
target_link_libraries(tensorkeep-fuzz PRIVATE tensorkeep-search)
target_link_options(tensorkeep-fuzz PRIVATE -fsanitize=fuzzer)
