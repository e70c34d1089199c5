if(NOT GLOW_WITH_TORCH)
  return()
endif()

# The package's folder, or one that stands for it until a wheel is made. An installed package has
# PyTorch beside it, or else in a program that has loaded it already.
set(GLOW_TORCH_RPATH $ORIGIN/../../torch/lib)
if(SKBUILD)
  set(GLOW_PACKAGE ${PROJECT_BINARY_DIR}/package)
else()
  set(GLOW_PACKAGE ${PROJECT_SOURCE_DIR}/python/torch_glow)
  if(GLOW_SANITIZE)
    set(GLOW_PACKAGE ${PROJECT_BINARY_DIR}/python/torch_glow)
  endif()
  set(GLOW_TORCH_RPATH ${GLOW_TORCH_ROOT}/lib)
  set(torch_of_this_tree "\"${GLOW_TORCH_ROOT}\"")
endif()
set(GLOW_PACKAGE ${GLOW_PACKAGE} PARENT_SCOPE)
set(GLOW_TORCH_RPATH ${GLOW_TORCH_RPATH} PARENT_SCOPE)

# Python and C++ load this one library, so a process has one set of settings and operators.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(torch_glow SHARED ${sources})
target_include_directories(torch_glow PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(torch_glow PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,glow_fusion>" glow_libtorch)
# LLVM names libraries, such as Z3, that none of the parts linked here needs.
target_link_options(torch_glow PRIVATE LINKER:--as-needed,--gc-sections,-Bsymbolic-functions)
glow_limit_exports(torch_glow)
set_target_properties(
  torch_glow
  PROPERTIES UNITY_BUILD ON
             LIBRARY_OUTPUT_DIRECTORY ${GLOW_PACKAGE}/lib
             BUILD_WITH_INSTALL_RPATH ON
             INSTALL_RPATH ${GLOW_TORCH_RPATH})
install(TARGETS torch_glow LIBRARY DESTINATION torch_glow/lib)

# What find_package(torch_glow) reads. A source tree has it in the same places as an installation.
set(headers ${GLOW_PACKAGE}/include/torch_glow)
configure_file(torch_glow.h ${headers}/torch_glow.h COPYONLY)
configure_file(../torch_glow/runtime/settings.h ${headers}/runtime/settings.h COPYONLY)
set(config ${GLOW_PACKAGE}/share/cmake/torch_glow/torch_glowConfig)
string(REGEX MATCH "^[0-9]+\\.[0-9]+\\.[0-9]+" torch_release ${GLOW_TORCH_VERSION})
configure_file(torch_glowConfig.cmake.in ${config}.cmake @ONLY)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(${config}Version.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${GLOW_PACKAGE}/include ${GLOW_PACKAGE}/share DESTINATION torch_glow)
install(FILES ../python/_glow_run.py DESTINATION .)
