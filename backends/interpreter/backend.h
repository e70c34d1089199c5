#pragma once

#include <memory>

#include "torch_glow/runtime/backend.h"

namespace glow::interpreter {

std::unique_ptr<Compiler> make_compiler(const Host& host);

}  // namespace glow::interpreter
