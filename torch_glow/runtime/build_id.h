#pragma once

#include <string_view>

namespace glow {

// The linker's hash of the program or library that this code is in, as it was loaded: its file may
// have been replaced since. Empty if the linker left none.
std::string_view build_id();

}  // namespace glow
