if(NOT GLOW_WITH_TORCH)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# find_package(Torch) would insist on a CUDA toolkit whenever PyTorch was built for CUDA.
execute_process(
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/package/pytorch.py
  OUTPUT_VARIABLE torch_root
  OUTPUT_STRIP_TRAILING_WHITESPACE
  RESULT_VARIABLE torch_missing
  ERROR_VARIABLE cause)
if(torch_missing)
  message(FATAL_ERROR "${cause}")
endif()
file(REAL_PATH ${torch_root} torch_root)
file(STRINGS ${torch_root}/version.py torch_version REGEX "^__version__")
string(REGEX REPLACE ".*['\"](.+)['\"].*" "\\1" torch_version "${torch_version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_root}/version.py)
message(STATUS "Building against PyTorch ${torch_version}")
set(GLOW_TORCH_VERSION ${torch_version} PARENT_SCOPE)
set(GLOW_TORCH_ROOT ${torch_root} PARENT_SCOPE)

add_library(glow_libtorch INTERFACE)
target_include_directories(glow_libtorch SYSTEM INTERFACE ${torch_root}/include)
target_link_directories(glow_libtorch INTERFACE ${torch_root}/lib)
target_link_libraries(glow_libtorch INTERFACE torch_cpu c10)
target_compile_definitions(glow_libtorch INTERFACE AT_PER_OPERATOR_HEADERS)
# TORCH_CHECK records its file. A checkout's place would end up in wheels, and defeat ccache.
target_compile_options(glow_libtorch INTERFACE -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)

glow_layer(glow_fusion fusion glow_core)
glow_export(glow_fusion)
target_link_libraries(glow_fusion PRIVATE glow_libtorch glow_cuda glow_interpreter glow_quantization
                                          OpenMP::OpenMP_CXX)
if(TARGET glow_cpu)
  target_link_libraries(glow_fusion PRIVATE glow_cpu)
  set_source_files_properties(backends.cpp PROPERTIES COMPILE_DEFINITIONS GLOW_HAS_CPU_BACKEND)
endif()
# PyTorch's headers take longer to parse than these files take to compile, so they are parsed once.
set_target_properties(glow_fusion PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(backends.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
