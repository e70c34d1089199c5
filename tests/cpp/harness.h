// Runs graphs on a backend without PyTorch. Test files named cpu_*.cpp are built only with LLVM.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <vector>

#include "backends/interpreter/array.h"
#include "torch_glow/ir/builder.h"
#include "torch_glow/runtime/backend.h"

namespace glow::testing {

// A dense row-major tensor. The harness lays it out with the graph's strides for a run.
using interpreter::Array;
using Arrays = std::vector<Array>;
using Numbers = std::vector<double>;

// Starts a std::thread for each member of a team. What it allocates is filled with NaNs.
const Host& host();

Array array_of(TensorType type, const Numbers& values);
Numbers numbers(const Array& array);

// A contiguous input whose index follows those that the builder already has.
Value add_input(Builder& builder, TensorType type, Binding binding = Binding::Activation);
// Makes the values contiguous outputs, and finishes their builder.
Graph finish(const std::vector<Value>& outputs);

inline Value floats(Builder& builder, Shape shape, Binding binding = Binding::Activation) {
  return add_input(builder, {DType::F32, std::move(shape)}, binding);
}

inline Value weights(Builder& builder, Shape shape) {
  return floats(builder, std::move(shape), Binding::Frozen);
}

inline Value conv(Value x, Value filters, int64_t stride, int64_t padding, int64_t dilation = 1) {
  const size_t spatial = x.rank() - 2;
  return x.builder->add(op::Conv{Shape(spatial, stride), Shape(spatial, dilation),
                                 Shape(spatial, padding), Shape(spatial, padding)},
                        {x, filters});
}

// One array for each input index: floats in (-1, 1), integers in [-8, 8) or [0, 16), and any Bools.
Arrays random_inputs(const Graph& graph, uint32_t seed = 0);

// The outputs, or nothing if a check failed. A write just outside an output fails the test.
std::optional<Arrays> run(const Executable& executable, const Graph& graph, const Arrays& inputs,
                          int threads = 1);
std::optional<Arrays> run(MakeCompiler backend, const Graph& graph, const Arrays& inputs,
                          int threads = 1);

// Whether each |actual - expected| is at most `tolerance` times the greater of |expected| and the
// root mean square of the finite expected values. Integers, NaNs and infinities must match.
::testing::AssertionResult close(const Array& actual, const Array& expected, double tolerance);

// Whether the backend, on one thread and on three, gives the Interpreter's answers.
::testing::AssertionResult matches_interpreter(MakeCompiler backend, const Graph& graph,
                                               const Arrays& inputs, double tolerance = 1e-5);
::testing::AssertionResult matches_interpreter(MakeCompiler backend, const Graph& graph,
                                               double tolerance = 1e-5);

// The Interpreter's value of a node of a graph under construction.
Numbers interpret(Value result, const Arrays& inputs = {});

}  // namespace glow::testing
