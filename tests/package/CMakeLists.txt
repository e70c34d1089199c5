# A user's project, which tests/test_cpp.py builds against the package.
cmake_minimum_required(VERSION 3.19)
project(package_tests LANGUAGES CXX)

find_package(torch_glow 0.1 REQUIRED)
find_package(GTest REQUIRED)
add_link_options(LINKER:--as-needed)

add_executable(package_tests package_test.cpp)
target_link_libraries(package_tests PRIVATE torch_glow::torch_glow GTest::gtest_main)

add_executable(only_load only_load.cpp)
target_link_libraries(only_load PRIVATE torch_glow::torch_glow)

add_subdirectory(../../examples/cpp example)
