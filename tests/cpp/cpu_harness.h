#pragma once

#include "backends/cpu/backend.h"
#include "tests/cpp/harness.h"
#include "torch_glow/ir/composites.h"

namespace glow::testing {

// The host's instructions with AVX2's tiles, for tests of a choice that depends on the vector
// width.
inline std::unique_ptr<Compiler> make_avx2_shaped(const Host& on) {
  cpu::Target target = cpu::host_target();
  target.vector_bytes = 32;
  target.vector_registers = 16;
  return cpu::make_compiler_for(on, target);
}

inline ::testing::AssertionResult cpu_agrees(const std::vector<Value>& outputs) {
  return matches_interpreter(cpu::make_compiler, finish(outputs));
}

inline size_t kernel_count(const Graph& graph) {
  return cpu::make_compiler(host())->compile(graph)->kernels().size();
}

// Whether the backend agrees with the Interpreter, in this many kernels.
inline ::testing::AssertionResult cpu_agrees_in(size_t kernels, const std::vector<Value>& outputs) {
  const Graph graph = finish(outputs);
  if (const size_t count = kernel_count(graph); count != kernels) {
    return ::testing::AssertionFailure() << count << " kernels instead of " << kernels;
  }
  return matches_interpreter(cpu::make_compiler, graph);
}

}  // namespace glow::testing
