#pragma once

#include "backends/cpu/backend.h"
#include "tests/cpp/harness.h"
#include "torch_glow/ir/composites.h"

namespace glow::testing {

// AVX2, on a host that has more.
inline cpu::Target narrowed_target() {
  return cpu::host_target_without({"avx512", "avx10", "avxvnni"});
}

inline std::unique_ptr<Compiler> make_narrowed(const Host& on) {
  return cpu::make_compiler_for(on, narrowed_target());
}

// AVX2's tiles on any host, for tests of a choice that depends on the vector width.
inline std::unique_ptr<Compiler> make_avx2_shaped(const Host& on) {
  cpu::Target target = narrowed_target();
  target.vector_bytes = 32;
  target.vector_registers = 16;
  return cpu::make_compiler_for(on, target);
}

// With the host's own code, and with AVX2's if that differs.
inline ::testing::AssertionResult cpu_agrees(const Graph& graph) {
  const ::testing::AssertionResult own = matches_interpreter(cpu::make_compiler, graph);
  if (!own || cpu::host_target().vector_bytes == narrowed_target().vector_bytes) return own;
  return matches_interpreter(make_narrowed, graph) << " with AVX2";
}

inline ::testing::AssertionResult cpu_agrees(const std::vector<Value>& outputs) {
  return cpu_agrees(finish(outputs));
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
  return cpu_agrees(graph);
}

// What LLVM has in hand when it fails is leaked on purpose, so such a test runs where no leak
// checker sees the end.
inline void in_child(const std::function<void()>& test) {
  EXPECT_EXIT((test(), _exit(::testing::Test::HasFailure())), ::testing::ExitedWithCode(0), "");
}

}  // namespace glow::testing
