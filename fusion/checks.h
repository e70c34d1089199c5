// What makes a setting's value a bad one, for Python, C++, the command and saved files alike. Each
// function throws std::invalid_argument, which is Python's ValueError, naming the valid values.
#pragma once

#include <span>
#include <string_view>

#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

// "Auto", or a backend that is built and can run on this machine.
void check_backend(std::string_view name);

// Qualified names of operators that this process knows. The error offers the nearest one.
void check_operators(std::span<const std::string> names);

// At least `least`, and below 2**31.
void check_count(std::string_view name, int64_t value, int64_t least);

// `wanted`, with each operator listed once and its devices settled. A backend or a blocklist that
// it shares with `good` is not checked.
Settings checked_settings(Settings wanted, const Settings& good = {});

}  // namespace glow::fusion
