if(NOT GLOW_WITH_TORCH)
  return()
endif()

# The package's folder, or one that stands for it until a wheel is made.
if(SKBUILD)
  set(GLOW_PACKAGE ${PROJECT_BINARY_DIR}/package)
else()
  set(GLOW_PACKAGE ${PROJECT_SOURCE_DIR}/python/torch_glow)
endif()
set(GLOW_PACKAGE ${GLOW_PACKAGE} PARENT_SCOPE)

# Python and C++ load this one library, so a process has one set of settings and operators.
add_library(torch_glow SHARED torch_glow.cpp)
target_include_directories(torch_glow PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(torch_glow PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,glow_fusion>" glow_libtorch)
target_link_options(torch_glow PRIVATE LINKER:--gc-sections LINKER:-Bsymbolic-functions
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(torch_glow PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${GLOW_PACKAGE}/lib
                                            INSTALL_RPATH $ORIGIN/../../torch/lib)
install(TARGETS torch_glow LIBRARY DESTINATION torch_glow/lib)
