#include "tests/cpp/harness.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>

#include "backends/interpreter/backend.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/runtime/guarded_blocks.h"

namespace glow::testing {
namespace {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

constexpr std::byte kPoison{0xff};  // A NaN in every float type.

// All the generated code that this program runs meets guard pages.
[[maybe_unused]] const int guard_pages = setenv("TORCH_GLOW_GUARD_PAGES", "1", 0);

class ThreadHost final : public Host {
 public:
  void run_team(int threads, TeamTask task, void* context) const override {
    const auto member = [&](int rank) { task(context, rank, threads); };
    std::vector<std::jthread> others;
    for (int rank = 1; rank < threads; ++rank) others.emplace_back(member, rank);
    member(0);
  }

  int thread_count() const override { return 2; }

  std::shared_ptr<std::byte> allocate(int64_t bytes) const override {
    const int64_t size = round_up(bytes, 64);
    const auto block = std::make_shared<GuardedBlocks>(size, 1, GuardedBlocks::Edge::End);
    std::fill_n(block->first(), size, kPoison);
    return {block, block->first()};
  }
};

// Memory for a strided tensor between two poisoned margins, aligned to no more than 8 bytes.
class Buffer {
 public:
  Buffer(const TensorType& type, const Strides& strides) {
    int64_t span = 1;
    for (int64_t axis = 0; axis < type.rank(); ++axis) {
      span += (type.shape[axis] - 1) * strides[axis];
    }
    bytes_.assign(2 * kMargin + (type.bytes() > 0 ? span * size_of(type.dtype) : 0), kPoison);
  }

  void* data() { return &bytes_[kMargin]; }
  bool margins_intact() const {
    return std::count(bytes_.begin(), bytes_.begin() + kMargin, kPoison) == kMargin &&
           std::count(bytes_.end() - kMargin, bytes_.end(), kPoison) == kMargin;
  }

 private:
  static constexpr int64_t kMargin = 136;
  std::vector<std::byte> bytes_;
};

// The Input node of each index, or null.
std::vector<const op::Input*> inputs_of(const Graph& graph) {
  std::vector<const op::Input*> inputs;
  for (const Node& node : graph.nodes) {
    if (const auto* input = node.as<op::Input>()) {
      inputs.resize(std::max(std::ssize(inputs), input->index + 1));
      inputs[input->index] = input;
    }
  }
  return inputs;
}

Array owned(const Array& borrowed) {
  Array array(borrowed.type());
  for (int64_t i = 0, count = array.size(); i < count; ++i) array.copy(i, borrowed, i);
  return array;
}

}  // namespace

const Host& host() {
  static const ThreadHost host;
  return host;
}

Array array_of(TensorType type, const Numbers& values) {
  Array array(std::move(type));
  for (int64_t i = 0, count = array.size(); i < count; ++i) array.set(i, values.at(i));
  return array;
}

Numbers numbers(const Array& array) { return array.reals(); }

Value add_input(Builder& builder, TensorType type, Binding binding) {
  const Strides strides = contiguous_strides(type.shape);
  return builder.input(std::ssize(inputs_of(builder.graph())), std::move(type), strides, binding);
}

Graph finish(const std::vector<Value>& outputs) {
  Builder& builder = *outputs.at(0).builder;
  for (Value output : outputs) builder.output(output, contiguous_strides(output.shape()));
  return builder.finish();
}

Arrays random_inputs(const Graph& graph, uint32_t seed) {
  std::mt19937 engine(seed);
  std::uniform_real_distribution<double> uniform(-1, 1);
  Arrays arrays;
  for (const op::Input* input : inputs_of(graph)) {
    Array& array = arrays.emplace_back(input ? input->type : TensorType{DType::F32, {0}});
    const DType dtype = array.dtype();
    for (int64_t i = 0, count = array.size(); i < count; ++i) {
      if (is_float(dtype)) {
        array.set(i, uniform(engine));
      } else {
        const auto value = static_cast<int64_t>(engine() % (dtype == DType::Bool ? 2 : 16));
        array.set(i, is_signed(dtype) ? value - 8 : value);
      }
    }
  }
  return arrays;
}

std::optional<Arrays> run(const Executable& executable, const Graph& graph, const Arrays& inputs,
                          int threads) {
  std::vector<Buffer> sources, targets;
  std::vector<const void*> source_pointers(inputs.size());
  std::vector<void*> target_pointers;
  for (const op::Input* input : inputs_of(graph)) {
    if (input == nullptr) continue;
    EXPECT_EQ(inputs.at(input->index).type(), input->type);
    void* data = sources.emplace_back(input->type, input->strides).data();
    inputs[input->index].write(data, input->strides);
    source_pointers[input->index] = data;
  }
  target_pointers.reserve(graph.outputs.size());
  for (const Output& output : graph.outputs) {
    target_pointers.push_back(targets.emplace_back(graph[output.node].type, output.strides).data());
  }
  const bool passed = executable.run(source_pointers, target_pointers, threads);
  Arrays outputs;
  for (size_t i = 0; i < targets.size(); ++i) {
    EXPECT_TRUE(targets[i].margins_intact()) << "a write outside output " << i;
    const auto& [node, strides] = graph.outputs[i];
    outputs.push_back(owned(Array::read(graph[node].type, targets[i].data(), strides)));
  }
  return passed ? std::optional(outputs) : std::nullopt;
}

std::optional<Arrays> run(MakeCompiler backend, const Graph& graph, const Arrays& inputs,
                          int threads) {
  return run(*backend(host())->compile(graph), graph, inputs, threads);
}

AssertionResult close(const Array& actual, const Array& expected, double tolerance) {
  if (actual.type() != expected.type()) {
    return AssertionFailure() << actual.type() << " is not " << expected.type();
  }
  const Numbers got = numbers(actual), wanted = numbers(expected);
  double squares = 0;
  for (double value : wanted) squares += std::isfinite(value) ? value * value : 0;
  const double typical = std::sqrt(squares / static_cast<double>(wanted.size()));
  for (int64_t i = 0; i < std::ssize(got); ++i) {
    bool same = got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]));
    if (!is_float(actual.dtype())) {
      same = actual.integer(i) == expected.integer(i);
    } else if (!same && std::isfinite(wanted[i])) {
      same = std::abs(got[i] - wanted[i]) <= tolerance * std::max(std::abs(wanted[i]), typical);
    }
    if (!same) {
      return AssertionFailure() << "element " << i << " of " << actual.type() << " is " << got[i]
                                << ", not " << wanted[i];
    }
  }
  return AssertionSuccess();
}

AssertionResult matches_interpreter(MakeCompiler backend, const Graph& graph, const Arrays& inputs,
                                    double tolerance) {
  const std::optional<Arrays> expected = run(interpreter::make_compiler, graph, inputs);
  const auto executable = backend(host())->compile(graph);
  for (int threads : {1, 3}) {
    const std::optional<Arrays> actual = run(*executable, graph, inputs, threads);
    if (actual.has_value() != expected.has_value()) {
      return AssertionFailure() << "the checks " << (actual ? "passed" : "failed") << " in\n"
                                << graph;
    }
    for (size_t i = 0; expected && i < expected->size(); ++i) {
      AssertionResult result = close(actual.value()[i], (*expected)[i], tolerance);
      if (!result)
        return result << " in output " << i << " on " << threads << " threads\n" << graph;
    }
  }
  return AssertionSuccess();
}

AssertionResult matches_interpreter(MakeCompiler backend, const Graph& graph, double tolerance) {
  return matches_interpreter(backend, graph, random_inputs(graph), tolerance);
}

Numbers interpret(Value result, const Arrays& inputs) {
  Graph graph = result.builder->graph();
  graph.outputs = {{result.id, contiguous_strides(result.shape())}};
  return numbers(run(interpreter::make_compiler, graph, inputs).value()[0]);
}

}  // namespace glow::testing
