// How the CUDA backend runs on tensors that are on the device: graphs, streams and memory.
#include <cstring>
#include <thread>

#include "backends/cuda/gpu.h"
#include "backends/cuda/libraries/loader.h"
#include "backends/interpreter/backend.h"
#include "tests/cpp/cuda_harness.h"
#include "torch_glow/runtime/counters.h"

namespace glow::testing {
namespace {

constexpr Placement kOnDevice{.device = 0};

// A graph's contiguous inputs and outputs in device memory, `skew` bytes from the alignment.
struct Tensors {
  Tensors(const Graph& graph, uint32_t seed, int64_t skew = 0)
      : graph(graph), values(random_inputs(graph, seed)) {
    const auto allocate = [&](const TensorType& type) {
      return memory.emplace_back(emulator::glow_devices()->allocate(0, type.bytes() + skew)).get() +
             skew;
    };
    for (const Array& value : values) inputs.push_back(allocate(value.type()));
    for (const Output& output : graph.outputs) outputs.push_back(allocate(graph[output.node].type));
    // Frozen weights are the same in all.
    const Arrays first = random_inputs(graph);
    for (const Node& node : graph.nodes) {
      const auto* input = node.as<op::Input>();
      if (input == nullptr) continue;
      if (input->binding == Binding::Frozen) values[input->index] = first[input->index];
      write(input->index);
    }
  }

  void write(int64_t i) {
    values[i].write(const_cast<void*>(inputs[i]), contiguous_strides(values[i].shape()));
  }

  ::testing::AssertionResult are_right(double tolerance = 1e-5) const {
    const Arrays expected = run(interpreter::make_compiler, graph, values).value();
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Array actual = Array::read(expected[i].type(), outputs[i], graph.outputs[i].strides);
      if (auto result = close(actual, expected[i], tolerance); !result) return result;
      std::memset(outputs[i], 0xff, actual.type().bytes());
    }
    return ::testing::AssertionSuccess();
  }

  ::testing::AssertionResult run_right(const Executable& executable) const {
    if (!executable.run(inputs, outputs, 1))
      return ::testing::AssertionFailure() << "a check failed";
    return are_right();
  }

  const Graph& graph;
  Arrays values;
  std::vector<std::shared_ptr<std::byte>> memory;
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
};

// Two branches that join, a folded weight and a live one: five kernels.
Graph branching(int64_t rows = 8) {
  Builder b;
  const Value x = floats(b, {rows, 16});
  const Value frozen = weights(b, {16, 16}) * 2, live = floats(b, {16, 16}, Binding::Live) * 0.5;
  const Value sum = softmax(matmul(x, frozen), 1) + matmul(x, live);
  return finish({matmul(sum, frozen)});
}

cuda::Handle new_stream() {
  // Like PyTorch's, they last as long as the process. This tells a leak checker so.
  static auto& streams = *new std::vector<cuda::Handle>;
  cuda::Handle& stream = streams.emplace_back();
  cuda::driver().cuStreamCreate(&stream, 0);
  return stream;
}

// How much a counter grows from now on.
auto growth_of(const std::atomic<int64_t>& counter) {
  return [&counter, before = counter.load()] { return counter - before; };
}

using CudaCalls = Emulated;

TEST_F(CudaCalls, OneGraphFollowsChangingAddressesWithoutCopiesOrWaits) {
  const Graph graph = branching();
  const auto executable = make_compiler()->compile_at(graph, kOnDevice);
  const auto graphs = growth_of(controls.graphs), waits = growth_of(controls.synchronizations);
  const auto reordered = growth_of(controls.reordered_nodes),
             early = growth_of(controls.early_launches);
  const std::array sets{Tensors(graph, 1), Tensors(graph, 2), Tensors(graph, 3)};
  EXPECT_TRUE(sets[0].run_right(*executable));
  EXPECT_TRUE(sets[1].run_right(*executable));
  const auto launches = growth_of(controls.launches), replays = growth_of(counters.graph_replays);
  for (const Tensors& tensors : sets) EXPECT_TRUE(tensors.run_right(*executable));
  const auto updates = growth_of(controls.node_updates);
  EXPECT_TRUE(sets[2].run_right(*executable));
  EXPECT_EQ(updates(), 0);
  EXPECT_EQ(graphs(), 1);
  EXPECT_EQ(replays(), 4);
  EXPECT_EQ(launches(), 0);
  EXPECT_EQ(waits(), 0);
  EXPECT_GT(reordered(), 0);
  EXPECT_GT(early(), 0);
}

TEST_F(CudaCalls, ALiveWeightIsReadOnEveryReplay) {
  const Graph graph = branching();
  const auto executable = make_compiler()->compile_at(graph, kOnDevice);
  Tensors tensors(graph, 1);
  for (int call = 0; call < 4; ++call) {
    tensors.values[2].set(call, 3.0);
    tensors.write(2);
    EXPECT_TRUE(tensors.run_right(*executable));
  }
}

TEST_F(CudaCalls, ALibraryCallOnMovingTensorsLeavesTheGraph) {
  Builder b;
  Value x = matmul(floats(b, {40, 3000}), weights(b, {3000, 36})) * 0.1;
  for (int layer = 0; layer < 3; ++layer) x = softmax(x, layer % 2) * 3;
  const Graph graph = finish({x});
  prefer_libraries();
  const auto executable = make_compiler()->compile_at(graph, kOnDevice);
  const std::array sets{Tensors(graph, 1), Tensors(graph, 2)};
  for (int i : {0, 0}) EXPECT_TRUE(sets[i].run_right(*executable));
  const auto calls = growth_of(controls.library_calls);
  EXPECT_TRUE(sets[0].run_right(*executable));
  EXPECT_EQ(calls(), 0);
  for (int i : {1, 0}) EXPECT_TRUE(sets[i].run_right(*executable));
  const auto graphs = growth_of(controls.graphs), replays = growth_of(counters.graph_replays);
  for (int i : {1, 0}) EXPECT_TRUE(sets[i].run_right(*executable));
  EXPECT_EQ(graphs(), 0);
  EXPECT_EQ(replays(), 2);
}

TEST_F(CudaCalls, WhateverTheDriverRefusesTheAnswerIsRight) {
  const Graph graph = branching();
  const std::array sets{Tensors(graph, 1), Tensors(graph, 2)};
  for (auto [fault, replays] : {std::pair(&controls.refuse_branches, 3),
                                {&controls.refuse_graphs, 0},
                                {&controls.refuse_updates, 1}}) {
    *fault = true;
    const auto executable = make_compiler()->compile_at(graph, kOnDevice);
    const auto replayed = growth_of(counters.graph_replays);
    for (int i : {0, 1, 0, 1}) EXPECT_TRUE(sets[i].run_right(*executable));
    EXPECT_EQ(replayed(), replays);
    *fault = false;
  }
}

TEST_F(CudaCalls, FeaturesCanBeTurnedOff) {
  const Graph graph = branching();
  const Tensors tensors(graph, 1);
  setenv("TORCH_GLOW_CUDA_OFF", "graphs,overlap", 1);
  const auto executable = make_compiler()->compile_at(graph, kOnDevice);
  const auto graphs = growth_of(controls.graphs), early = growth_of(controls.early_launches);
  for (int call = 0; call < 3; ++call) EXPECT_TRUE(tensors.run_right(*executable));
  EXPECT_EQ(graphs() + early(), 0);
  setenv("TORCH_GLOW_CUDA_OFF", "graph", 1);
  EXPECT_THROW(make_compiler()->compile(graph), std::invalid_argument);
}

TEST_F(CudaCalls, MisalignedTensors) {
  const Graph graph = branching();
  const auto executable = make_compiler()->compile_at(graph, kOnDevice);
  for (int64_t skew : {0, 0, 4, 8}) EXPECT_TRUE(Tensors(graph, 1, skew).run_right(*executable));
}

TEST_F(CudaCalls, PlansShareWeightsAndAnArenaThatGrows) {
  const auto compiler = make_compiler();
  const Graph small = branching(), large = branching(12);
  const auto prepared = growth_of(counters.weights_prepared);
  const auto first = compiler->compile_at(small, kOnDevice);
  const Tensors few(small, 1);
  Tensors many(large, 1);
  many.values[1] = few.values[1];
  for (int call = 0; call < 3; ++call) EXPECT_TRUE(few.run_right(*first));
  EXPECT_TRUE(many.run_right(*compiler->compile_at(large, kOnDevice)));
  EXPECT_TRUE(few.run_right(*first));
  EXPECT_EQ(prepared(), 1);
}

TEST_F(CudaCalls, ThreadsOnTheirOwnStreamsAndOnOne) {
  const Graph graph = branching();
  const auto executable = make_compiler()->compile_at(graph, kOnDevice);
  const auto waits = growth_of(controls.event_waits);
  std::vector<std::jthread> threads;
  for (cuda::Handle stream : {cuda::Handle{}, cuda::Handle{}, new_stream(), new_stream()}) {
    threads.emplace_back([&, stream, seed = threads.size()] {
      emulator::glow_emulator_selection()->stream = stream;
      const Tensors tensors(graph, seed);
      for (int call = 0; call < 10; ++call) EXPECT_TRUE(tensors.run_right(*executable));
    });
  }
  threads.clear();
  EXPECT_EQ(waits(), 2) << "each other stream waits once for the folded weight";
}

TEST_F(CudaCalls, ANewThreadKeepsItsCurrentDevice) {
  const std::jthread thread([] {
    const Graph graph = branching();
    EXPECT_TRUE(Tensors(graph, 1).run_right(*make_compiler()->compile_at(graph, {.device = 1})));
    cuda::Handle context = nullptr;
    cuda::driver().cuCtxGetCurrent(&context);
    EXPECT_EQ(context, nullptr);
  });
}

TEST_F(CudaCalls, InsideTheCallersCapture) {
  const cuda::Driver& api = cuda::driver();
  const Graph graph = branching();
  for (bool warm : {false, true}) {
    const auto compiler = make_compiler();
    auto executable = compiler->compile_at(graph, kOnDevice);
    Tensors tensors(graph, 1);
    if (warm) {
      EXPECT_TRUE(tensors.run_right(*executable));
    }
    selection.stream = new_stream();
    cuda::Handle captured = nullptr, replayable = nullptr;
    ASSERT_EQ(api.cuStreamBeginCapture_v2(selection.stream, 0), 0);
    EXPECT_TRUE(executable->run(tensors.inputs, tensors.outputs, 1));
    ASSERT_EQ(api.cuStreamEndCapture(selection.stream, &captured), 0);
    EXPECT_TRUE(tensors.run_right(*executable));
    executable = nullptr;
    ASSERT_EQ(api.cuGraphInstantiateWithFlags(&replayable, captured, 0), 0);
    tensors.values[0].set(0, 2.0);
    tensors.write(0);
    EXPECT_EQ(api.cuGraphLaunch(replayable, nullptr), 0);
    EXPECT_TRUE(tensors.are_right());
    api.cuGraphExecDestroy(replayable);
    api.cuGraphDestroy(captured);
  }
}

TEST_F(CudaCalls, AFailedCheckIsReportedAndForgotten) {
  Builder b;
  const Value x = floats(b, {700});
  b.check(lt(x, 5));
  b.check(gt(x, -5));
  const Graph graph = finish({x * 2});
  const auto executable = make_compiler()->compile_at(graph, kOnDevice);
  Tensors tensors(graph, 1);
  for (double last : {0.0, 9.0, 0.0, -9.0, 0.0}) {
    tensors.values[0].set(699, last);
    tensors.write(0);
    EXPECT_EQ(executable->run(tensors.inputs, tensors.outputs, 1), last == 0);
  }
}

TEST_F(CudaCalls, IndicesAreAssertedOnTheDeviceWithoutAWait) {
  Builder b;
  const Value places = add_input(b, {DType::I64, {5}});
  b.check(ge(places, -1000) & lt(places, 1000));
  const Graph graph = finish({places * 2});
  const auto executable = make_compiler()->compile_at(graph, kOnDevice);
  const auto waits = growth_of(controls.synchronizations);
  Tensors tensors(graph, 1);
  EXPECT_TRUE(tensors.run_right(*executable));
  EXPECT_EQ(waits(), 0);
  tensors.values[0].set(4, int64_t{1000});
  tensors.write(0);
  ::testing::internal::CaptureStderr();
  EXPECT_THROW(tensors.run_right(*executable), cuda::DeviceError);
  EXPECT_NE(::testing::internal::GetCapturedStderr().find("assert"), std::string::npos);
}

TEST_F(CudaCalls, IndicesBehindAGuardAreReportedAndNotAsserted) {
  Builder b;
  const Value places = add_input(b, {DType::I64, {1}});
  b.check(ge(places, 0) & lt(places, 1000));
  const Graph graph = finish({places * 2, lt(places, 1000)});
  Tensors tensors(graph, 1);
  tensors.values[0].set(0, int64_t{1000});
  tensors.write(0);
  EXPECT_FALSE(
      make_compiler()->compile_at(graph, kOnDevice)->run(tensors.inputs, tensors.outputs, 1));
}

TEST_F(CudaCalls, WeightsFromTheHostStayOnTheDevice) {
  const Graph graph = branching();
  const auto executable = make_compiler()->compile(graph);
  Arrays inputs = random_inputs(graph);
  run(*executable, graph, inputs);
  const auto uploads = growth_of(controls.uploads);
  run(*executable, graph, inputs);
  EXPECT_EQ(uploads(), 1);
  inputs[2].set(255, 2.0);
  EXPECT_TRUE(close(run(*executable, graph, inputs).value()[0],
                    run(interpreter::make_compiler, graph, inputs).value()[0], 1e-5));
  EXPECT_EQ(uploads(), 3);
}

TEST_F(CudaCalls, OperandsAreRoundedToTf32OnlyWhereAllowed) {
  for (auto [depth, in_library] : {std::pair(40, false), {3000, false}, {3000, true}}) {
    if (in_library) prefer_libraries();
    Builder b;
    const Graph graph = finish({matmul(floats(b, {40, depth}), floats(b, {depth, 36}))});
    const Tensors tensors(graph, 1);
    EXPECT_TRUE(
        tensors.run_right(*make_compiler()->compile_at(graph, {.device = 0, .tf32_conv = true})));
    const auto rounding = make_compiler()->compile_at(graph, {.device = 0, .tf32_matmul = true});
    EXPECT_FALSE(tensors.run_right(*rounding));
    EXPECT_TRUE(tensors.are_right(3e-3));
  }
}

TEST_F(CudaCalls, ManyLengthsTakeFewKernels) {
  const auto compiler = make_compiler();
  const auto compiled = growth_of(counters.kernels_compiled);
  for (int64_t length = 100; length < 300; ++length) {
    Builder b;
    const Graph graph = finish({floats(b, {length}) * (0.5 * length) + 7});
    EXPECT_TRUE(Tensors(graph, 1).run_right(*compiler->compile_at(graph, kOnDevice)));
  }
  EXPECT_LE(compiled(), 8);
}

TEST_F(CudaCalls, ACallOnHostTensorsGoesToTheIdleGpu) {
  Builder builder;
  const Graph graph = finish({matmul(floats(builder, {3, 8}), weights(builder, {8, 8}))});
  const auto executable =
      cuda::make_compiler(host(), *emulator::glow_devices(), {.count = 2})->compile(graph);
  const Arrays inputs = random_inputs(graph);
  const Array expected = run(interpreter::make_compiler, graph, inputs).value()[0];
  const size_t unused = cuda::gpu_status(1).free_bytes;
  for (const int busy : {0, 1}) {
    cuda::Gpu::at(0).running_calls = busy;
    EXPECT_TRUE(close(run(*executable, graph, inputs).value()[0], expected, 1e-5));
    EXPECT_EQ(cuda::gpu_status(1).free_bytes < unused, busy == 1);
  }
  cuda::Gpu::at(0).running_calls = 0;
}

TEST_F(CudaCalls, TensorsOnAGpuThatIsNotAvailableAreDeclined) {
  Builder builder;
  const Graph graph = finish({-floats(builder, {3})});
  const auto compiler = cuda::make_compiler(host(), *emulator::glow_devices(), {.allowed = {1}});
  EXPECT_THROW(compiler->compile_at(graph, kOnDevice), Unsupported);
}

}  // namespace
}  // namespace glow::testing
