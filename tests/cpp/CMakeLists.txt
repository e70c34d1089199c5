find_package(GTest REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
set(layers glow_interpreter glow_quantization)
if(TARGET glow_cpu)
  list(APPEND layers glow_cpu)
else()
  list(FILTER sources EXCLUDE REGEX "/cpu_[^/]*$")
endif()

add_executable(glow_tests ${sources})
target_link_libraries(glow_tests PRIVATE ${layers} GTest::gtest_main Threads::Threads)
# The tests spend their time in the libraries, and compile three times as fast unoptimised.
target_compile_options(glow_tests PRIVATE -O0)
target_precompile_headers(glow_tests PRIVATE <gtest/gtest.h>)
set_target_properties(glow_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
