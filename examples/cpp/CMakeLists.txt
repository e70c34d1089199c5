cmake_minimum_required(VERSION 3.19)
project(classify LANGUAGES CXX)

find_package(torch_glow REQUIRED)
add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE torch_glow::torch_glow)
