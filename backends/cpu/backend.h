#pragma once

#include <memory>

#include "backends/cpu/target.h"
#include "torch_glow/runtime/backend.h"

namespace glow::cpu {

std::unique_ptr<Compiler> make_compiler(const Host& host);
// For a target whose instructions this processor has.
std::unique_ptr<Compiler> make_compiler_for(const Host& host, const Target& target);

// LLVM's version, and what code is generated for.
std::string details();

}  // namespace glow::cpu
