# NVIDIA's libraries are opened at run time, and libraries/api.h declares what is used of them.
find_package(Threads REQUIRED)
glow_layer(glow_cuda backends/cuda glow_core)
target_link_libraries(glow_cuda PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
