cmake_minimum_required(VERSION 3.22)
project(best_model LANGUAGES CXX)

find_package(tensorkeep REQUIRED)

add_executable(best_model best_model.cpp)
target_compile_features(best_model PRIVATE cxx_std_20)
target_link_libraries(best_model PRIVATE tensorkeep::tensorkeep)
