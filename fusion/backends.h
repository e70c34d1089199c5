// The list of backends, and the way from a lowered graph to one of them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "torch_glow/runtime/backend.h"
#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

std::vector<std::string> built_backends();

// Why a backend that is built cannot run on this machine, or nothing.
std::string backend_obstacle(std::string_view name);
// Its libraries' versions and its target, for a bug report.
std::string backend_details(std::string_view name);

// The settings' backend, with "Auto" decided.
std::string backend_name(const Settings& settings, const Placement& placement);

// A compiler that applies the settings' conversions and then their backend. It declines every
// graph if that backend is not built.
std::unique_ptr<Compiler> make_compiler(const Settings& settings);

}  // namespace glow::fusion
