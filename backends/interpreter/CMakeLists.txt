glow_layer(glow_interpreter backends/interpreter glow_core)
# GCC vectorises a loop of unknown length only from -O3, which halves the time of a product.
set_source_files_properties(contractions.cpp PROPERTIES COMPILE_OPTIONS -O3)
