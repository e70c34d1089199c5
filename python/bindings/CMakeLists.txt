if(NOT GLOW_WITH_TORCH)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# pybind11 comes from PyTorch's headers: graphs and nodes can only cross between equal versions.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(_native MODULE ${sources})
target_link_libraries(_native PRIVATE torch_glow glow_libtorch torch_python Python::Module)
target_compile_definitions(_native PRIVATE GLOW_VERSION="${PROJECT_VERSION}")
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL LINKER:--gc-sections)
glow_limit_exports(_native)
# Importing torch first loads its libraries, so the module needs no path to them.
set_target_properties(
  _native
  PROPERTIES PREFIX ""
             SUFFIX .${Python_SOABI}.so
             UNITY_BUILD ON
             LIBRARY_OUTPUT_DIRECTORY ${GLOW_PACKAGE}
             BUILD_WITH_INSTALL_RPATH ON
             INSTALL_RPATH $ORIGIN/lib)

# The package checks this before it loads the module, which might not even link otherwise.
file(CONFIGURE OUTPUT ${GLOW_PACKAGE}/_native.torch-version CONTENT "${GLOW_TORCH_VERSION}\n")
if(NOT SKBUILD)
  # torch.compile looks for entry points, which only an installed package would have.
  file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml entry_point REGEX "^glow = ")
  string(REPLACE "\"" "" entry_point "${entry_point}")
  set(metadata ${PROJECT_SOURCE_DIR}/python/torch_glow_in_tree.dist-info)
  file(CONFIGURE OUTPUT ${metadata}/METADATA CONTENT "Name: torch_glow_in_tree\nVersion: 0\n")
  file(CONFIGURE OUTPUT ${metadata}/entry_points.txt
       CONTENT "[torch_dynamo_backends]\n${entry_point}\n")
endif()
install(TARGETS _native LIBRARY DESTINATION torch_glow)
install(FILES ${GLOW_PACKAGE}/_native.torch-version DESTINATION torch_glow)
