if(NOT GLOW_WITH_TORCH OR NOT GLOW_WITH_COMMAND)
  return()
endif()

find_path(CLI11_INCLUDE_DIR CLI/CLI.hpp)
if(NOT CLI11_INCLUDE_DIR)
  message(FATAL_ERROR "glow-run needs CLI11. Install libcli11-dev, or configure with "
                      "-DGLOW_WITH_COMMAND=OFF.")
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(glow-run ${sources})
target_include_directories(glow-run SYSTEM PRIVATE ${CLI11_INCLUDE_DIR} ${GLOW_JSON_HEADERS})
target_link_libraries(glow-run PRIVATE torch_glow glow_libtorch)
# Loading libtorch.so registers the GPUs, where PyTorch was built for them.
target_link_options(glow-run PRIVATE LINKER:--push-state,--no-as-needed,-ltorch,--pop-state)
# Its time goes into the libraries.
target_compile_options(glow-run PRIVATE -O1)
set_source_files_properties(
  options.cpp PROPERTIES COMPILE_DEFINITIONS
                         "GLOW_VERSION=\"${PROJECT_VERSION}\";GLOW_TORCH_VERSION=\"${GLOW_TORCH_VERSION}\"")
# PyTorch's headers are parsed once.
set_source_files_properties(arguments.cpp main.cpp values.cpp PROPERTIES UNITY_GROUP torch)
set_target_properties(
  glow-run
  PROPERTIES UNITY_BUILD ON
             UNITY_BUILD_MODE GROUP
             RUNTIME_OUTPUT_DIRECTORY ${GLOW_PACKAGE}/bin
             BUILD_WITH_INSTALL_RPATH ON
             INSTALL_RPATH "$ORIGIN/../lib;${GLOW_TORCH_RPATH}")
install(TARGETS glow-run RUNTIME DESTINATION torch_glow/bin)
