# A stand-in for NVIDIA's driver and libraries, which runs what the real NVRTC compiles.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(glow_emulator SHARED ${sources})
target_include_directories(glow_emulator PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(glow_emulator PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(glow_emulator PRIVATE -frounding-math)
set_target_properties(glow_emulator PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# PyTorch's CUDA builds bring NVRTC along, in a folder beside their own.
file(GLOB nvrtc ${GLOW_TORCH_ROOT}/../nvidia/*/lib/libnvrtc.so.1[23])
list(APPEND nvrtc libnvrtc.so.13)
list(GET nvrtc 0 nvrtc)
target_compile_definitions(glow_emulator PRIVATE GLOW_NVRTC="${nvrtc}")
