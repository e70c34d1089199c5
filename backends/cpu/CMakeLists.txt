if(NOT GLOW_WITH_LLVM)
  return()
endif()

# Debian and Ubuntu keep each LLVM in a folder of its own; the newest is tried first.
file(GLOB llvm_roots /usr/lib/llvm-19 /usr/lib/llvm-[2-9][0-9])
list(SORT llvm_roots COMPARE NATURAL ORDER DESCENDING)
find_package(LLVM CONFIG QUIET HINTS ${llvm_roots})
if(NOT LLVM_FOUND OR LLVM_VERSION_MAJOR LESS 19)
  message(FATAL_ERROR "The CPU backend needs LLVM 19 or newer. Install llvm-22-dev (or llvm-19-dev), "
                      "libzstd-dev and zlib1g-dev, or configure with -DGLOW_WITH_LLVM=OFF.")
endif()
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  message(FATAL_ERROR "The CPU backend needs xxhash.h. Install libxxhash-dev.")
endif()

llvm_map_components_to_libnames(llvm_libraries orcjit scalaropts nativecodegen)
# The tests generate code for Arm on any machine.
llvm_map_components_to_libnames(aarch64 aarch64codegen aarch64desc aarch64info)
add_library(glow_llvm_aarch64 INTERFACE)
target_link_libraries(glow_llvm_aarch64 INTERFACE ${aarch64})
glow_layer(glow_cpu backends/cpu glow_core)
target_include_directories(glow_cpu SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS} ${XXHASH_INCLUDE_DIR})
target_link_libraries(glow_cpu PRIVATE ${llvm_libraries} ${CMAKE_DL_LIBS})
set_source_files_properties(steps/scatter_step.cpp steps/sort_step.cpp
                            PROPERTIES COMPILE_OPTIONS -O3)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set_source_files_properties(hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
endif()
