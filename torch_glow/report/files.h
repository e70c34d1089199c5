// The files that the debugging switches and glow-run write. These functions throw
// std::runtime_error.
#pragma once

#include <filesystem>
#include <string_view>

#include "torch_glow/report/profile.h"

namespace glow {

// TORCH_GLOW_DEBUG_DIR, or else torch_glow_debug in the current directory. It may not exist yet.
std::filesystem::path debug_folder();

// Makes the file's folder if need be.
void write_file(const std::filesystem::path& path, std::string_view contents);

// A failure leaves the file that was there. Links are followed, and permissions stay. A device, a
// pipe, or a file that its folder does not let us replace is written in place. Throws
// std::system_error.
void replace_file(const std::filesystem::path& path, std::string_view contents);

// Adds to this process's trace, which is whole JSON after every call.
void add_to_trace(const TimedCall& call);

}  // namespace glow
