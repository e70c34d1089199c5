// Other processors than this one: their instruction sets, and their numbers of cores.
#include "backends/cpu/crowding.h"
#include "backends/cpu/steps/tiles.h"
#include "backends/interpreter/backend.h"
#include "tests/cpp/cpu_harness.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/runtime/counters.h"

extern "C" {
void LLVMInitializeAArch64TargetInfo();
void LLVMInitializeAArch64Target();
void LLVMInitializeAArch64TargetMC();
void LLVMInitializeAArch64AsmPrinter();
}

namespace glow::testing {
namespace {

using namespace std::chrono_literals;
using enum cpu::IntegerDot;

// It has a function of every kind.
Graph every_kind_of_step() {
  Builder b;
  const auto layer = [&](Value x, Shape filters) {
    return silu(conv(x, weights(b, std::move(filters)), 1, 1) / 8);
  };
  const Value x = layer(layer(floats(b, {1, 48, 14, 14}), {1, 48, 48, 3, 3}), {48, 1, 1, 3, 3});
  const Value rows = reshape(layer(x, {24, 2, 2, 3, 3}), {1, 48, 196});
  const Value mixed = b.add(op::Attention{0.01}, {rows, rows, rows});
  const Value live = matmul(mixed, transpose(floats(b, {130, 196}, Binding::Live), 0, 1));
  const Value few =
      matmul(slice(mixed, 1, 0, 5), transpose(floats(b, {9, 196}, Binding::Live), 0, 1));
  const Value codes = matmul(add_input(b, {DType::U8, {13, 40}}),
                             add_input(b, {DType::I8, {40, 70}}, Binding::Frozen));
  const Value gradient = matmul(transpose(live, 1, 2), mixed);
  return finish({few, codes, gradient,
                 softmax(matmul(live, add_input(b, {DType::F16, {130, 70}}, Binding::Frozen)), 2)});
}

int64_t functions_generated(const cpu::Target& target) {
  const int64_t before = counters.kernels_compiled;
  cpu::make_compiler_for(host(), target)->compile(every_kind_of_step());
  // Planning a sparse product runs code, so its functions are asked for by name.
  cpu::Jit jit(target);
  cpu::transpose_function(jit, {DType::F16, true});
  for (int vectors = 1; vectors <= cpu::kSparseVectors; ++vectors)
    cpu::sparse_function(jit, vectors);
  jit.compile(host());
  return counters.kernels_compiled - before;
}

// Their tiles have every height.
void expect_sparse_products_are_right(const cpu::Target& target) {
  Builder b;
  const Value matrix = weights(b, {403, 131});
  std::vector<Value> results;
  for (int64_t vectors : {1, 2, 7}) {
    const Value rows = floats(b, {vectors * target.lanes(DType::F32) - 1, 403});
    results.push_back(gelu(matmul(rows, matrix)));
  }
  const Graph graph = finish(results);
  Arrays inputs = random_inputs(graph);
  Numbers values = numbers(inputs[0]);
  std::ranges::replace_if(values, [](double value) { return std::abs(value) < 0.9; }, 0);
  inputs[0] = array_of(graph[0].type, values);
  const std::vector<float> stored(values.begin(), values.end());
  const void* const frozen = stored.data();
  const auto executable =
      cpu::make_compiler_for(host(), target)->compile_at(graph, {.frozen = {&frozen, 1}});

  for (const KernelInfo& kernel : executable->kernels())
    EXPECT_TRUE(kernel.name.starts_with("sparse"));
  const Arrays expected = run(interpreter::make_compiler, graph, inputs).value();
  for (int threads : {1, 3, 16}) {
    const Arrays actual = run(*executable, graph, inputs, threads).value();
    for (size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(close(actual[i], expected[i], 1e-5));
  }
}

TEST(CpuTargets, SparseProductsAreRightOnAnyTeam) {
  expect_sparse_products_are_right(cpu::host_target());
}

#ifdef __x86_64__
TEST(CpuTargets, SparseProductsAreRightAtEveryWidth) {
  expect_sparse_products_are_right(narrowed_target());
  expect_sparse_products_are_right({"x86-64", "", 16, 16});
  expect_sparse_products_are_right({"x86-64", "", 64, 32});
}

TEST(CpuTargets, PlainSse2AndWideVectorsGiveTheSameAnswers) {
  EXPECT_TRUE(matches_interpreter(
      [](const Host& on) { return cpu::make_compiler_for(on, {"x86-64", "", 16, 16}); },
      every_kind_of_step(), 1e-4));
  // AVX-512's tiles, in instructions that every x86 processor has.
  EXPECT_TRUE(matches_interpreter(
      [](const Host& on) { return cpu::make_compiler_for(on, {"x86-64", "", 64, 32}); },
      every_kind_of_step(), 1e-4));
}

TEST(CpuTargets, AnInstructionThatLlvmCannotFindIsAnErrorAndNotTheEnd) {
  in_child([] {
    const cpu::Target lacking{.cpu = "x86-64", .integer_dot = Vnni};
    cpu::Jit jit(lacking);
    cpu::tile_function(jit, {.weights = DType::I32});
    EXPECT_THROW(jit.compile(host()), InternalError);
    EXPECT_GT(functions_generated({"x86-64", "", 16, 16, 1 << 18}), 15);
  });
}

TEST(CpuTargets, CodeIsGeneratedForAvx512) {
  EXPECT_GT(functions_generated({"skylake-avx512", "", 64, 32, 1 << 20, false, "", Pairs}), 15);
  EXPECT_GT(functions_generated({"znver4", "", 64, 32, 1 << 20, true, "", Vnni}), 15);
  EXPECT_GT(functions_generated({"alderlake", "", 32, 16, 1 << 20, false, "", Vnni}), 15);
}
#endif

TEST(CpuTargets, CodeIsGeneratedForNeon) {
  LLVMInitializeAArch64TargetInfo();
  LLVMInitializeAArch64Target();
  LLVMInitializeAArch64TargetMC();
  LLVMInitializeAArch64AsmPrinter();
  EXPECT_GT(functions_generated(
                {"neoverse-n1", "+neon", 16, 32, 1 << 20, false, "aarch64-linux-gnu", ArmSigned}),
            15);
  EXPECT_GT(functions_generated(
                {"neoverse-v1", "+neon", 16, 32, 1 << 20, false, "aarch64-linux-gnu", ArmMixed}),
            15);
}

TEST(CpuThreads, SixtyFourWorkersGiveTheSameAnswers) {
  const Graph graph = every_kind_of_step();
  const Arrays inputs = random_inputs(graph);
  const Arrays expected = run(cpu::make_compiler, graph, inputs).value();
  for (int threads : {16, 64}) {
    const Arrays actual = run(cpu::make_compiler, graph, inputs, threads).value();
    for (size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(close(actual[i], expected[i], 1e-5));
  }
}

TEST(CpuThreads, AGridCoversAProductOnceAndKeepsManyWorkersBusy) {
  // BERT's projection, and ResNet's first and last layers.
  for (const auto& [tiles, panels] : {std::pair(22, 48), {2091, 4}, {9, 128}}) {
    for (int size : {2, 16, 64}) {
      int64_t total = 0, most = 0;
      for (int rank = 0; rank < size; ++rank) {
        const auto [rows, columns] = cpu::grid_share({rank, size}, tiles, panels, 24, 1, 256);
        total += rows.size() * columns.size();
        most = std::max(most, rows.size() * columns.size());
      }
      EXPECT_EQ(total, tiles * panels);
      EXPECT_LE(4 * most * size, 5 * total) << tiles << " tiles for " << size;
    }
  }
}

TEST(CpuThreads, ATeamIsLeftForAWhileOnlyWhenItKeepsCostingMoreThanItSaves) {
  cpu::Crowding crowding;
  const auto now = cpu::Crowding::Clock::now();
  crowding.record(now, 1s, 0ms);
  for (int call = 0; call < 100; ++call) crowding.record(now, 4ms, 5ms);
  EXPECT_FALSE(crowding.is_crowded(now));
  for (int call = 0; call < 10; ++call) crowding.record(now, 4ms, 1ms);
  EXPECT_TRUE(crowding.is_crowded(now));
  EXPECT_FALSE(crowding.is_crowded(now + 1s));
}

}  // namespace
}  // namespace glow::testing
