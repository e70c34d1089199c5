#include "backends/cpu/backend.h"

#include <llvm/Config/llvm-config.h>

#include <array>
#include <map>

#include "backends/cpu/constants.h"
#include "backends/cpu/matrix_units.h"
#include "backends/cpu/sparse_store.h"
#include "torch_glow/kernels/winograd.h"
#include "torch_glow/passes/fold_constants.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/runtime/mutex.h"
#include "torch_glow/runtime/stack.h"

namespace glow::cpu {
namespace {

// Compiles the graph without Winograd's algorithm.
using DirectPlanner = std::function<std::shared_ptr<const Executable>()>;

// The direct forms of a group's plans. They hold a second packed copy of some weights, and so are
// kept only while calls keep needing them.
class DirectForms {
 public:
  std::shared_ptr<const Executable> of(const Executable* plan, const DirectPlanner& planner) {
    std::unique_lock lock(mutex_);
    calls_left_ = kCallsKept;
    if (const auto known = by_plan_.find(plan); known != by_plan_.end()) return known->second;
    // A thread that drops a plan needs the lock, and may hold the GIL that a planner waits for.
    lock.unlock();
    std::shared_ptr<const Executable> form;
    with_stack(kCompilerStackBytes, [&] { form = planner(); });
    lock.lock();
    calls_left_ = kCallsKept;
    return by_plan_.try_emplace(plan, form).first->second;
  }

  void count_unspoiled_call() {
    if (calls_left_.load(std::memory_order_relaxed) <= 0) return;
    if (--calls_left_ > 0) return;
    const std::lock_guard lock(mutex_);
    by_plan_.clear();
  }

  void forget(const Executable* plan) {
    const std::lock_guard lock(mutex_);
    by_plan_.erase(plan);
  }

 private:
  // Making a direct form again takes about as long as two calls of a ResNet.
  static constexpr int kCallsKept = 64;

  Mutex mutex_;
  std::atomic<int> calls_left_ = 0;
  std::map<const Executable*, std::shared_ptr<const Executable>> by_plan_;
};

// What a plan that uses Winograd's algorithm falls back on.
struct Direct {
  std::shared_ptr<DirectForms> forms;
  DirectPlanner planner;
};

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const Host& host, std::shared_ptr<ArenaPool> arenas, Program program,
                std::shared_ptr<ConstantStore> store,
                std::vector<std::shared_ptr<Constant>> constants, Direct direct)
      : host_(host),
        arenas_(std::move(arenas)),
        program_(std::move(program)),
        constants_(std::move(store), std::move(constants)),
        direct_(std::move(direct)) {}

  ~CpuExecutable() override {
    if (direct_.forms) direct_.forms->forget(this);
  }

  bool run(std::span<const void* const> inputs, std::span<void* const> outputs,
           int threads) const override {
    std::shared_ptr<const ConstantView> holder;
    const ConstantView& constants = constants_.current(host_, inputs, threads, holder);
    KernelWatcher* watcher = KernelWatcher::active;
    if (watcher != nullptr) watcher->start(*this);
    const Program::Outcome outcome =
        program_.run(host_, *arenas_, {inputs, constants.pointers, outputs}, threads, watcher);
    if (outcome == Program::Outcome::Spoiled)
      return direct_.forms->of(this, direct_.planner)->run(inputs, outputs, threads);
    if (direct_.forms) direct_.forms->count_unspoiled_call();
    return outcome == Program::Outcome::Done;
  }

  void prepare(std::span<const void* const> inputs, int threads) const override {
    std::shared_ptr<const ConstantView> holder;
    constants_.current(host_, inputs, threads, holder);
  }

  std::vector<int64_t> outputs_in_place() const override { return program_.outputs_in_place(); }
  std::vector<KernelInfo> kernels() const override { return program_.kernels(); }

 private:
  const Host& host_;
  std::shared_ptr<ArenaPool> arenas_;
  Program program_;
  Constants constants_;
  Direct direct_;
};

// Weights that are transformed as they are used remain at hand for the tiles that go wrong.
bool may_be_spoiled(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return node.is<op::Conv>() && !node.as<op::Conv>()->tile.empty() &&
           is_in_winograd_domain(graph[node.operands[1]].type.shape);
  });
}

// What a group's plans share. Plans keep it alive, since one may compile its direct form when it
// runs.
class Planner : public std::enable_shared_from_this<Planner> {
 public:
  Planner(const Host& host, Target target)
      : host_(host), target_(std::move(target)), arenas_(std::make_shared<ArenaPool>(host)) {}

  std::shared_ptr<const Executable> plan(const Graph& graph, bool winograd,
                                         const Placement& placement) {
    const std::lock_guard lock(mutex_);
    constants_->start_plan();
    const PassOptions options{.panel_bytes = target_.panel_bytes(),
                              .winograd = winograd,
                              .tiles = &tiles_,
                              .bounds_runs = target_.integer_dot == IntegerDot::Pairs,
                              .bf16_pairs = target_.bf16_dot};
    Folded folded = fold_constants(optimize(graph, options),
                                   [&](const Graph& source) { return constants_->keeps(source); });
    SparseOperands sparse = sparse_.take(host_, target_, placement.frozen, folded);
    Jit jit(target_);
    std::vector<std::shared_ptr<Constant>> constants;
    constants.reserve(folded.constants.size());
    for (Graph& source : folded.constants)
      constants.push_back(constants_->find_or_add(std::move(source), jit));
    history_.start_plan();
    Program program(folded.main, folded.strides, folded.first_constant,
                    {jit, &history_, std::move(sparse)}, placement.updates);
    jit.compile(host_);

    Direct direct;
    if (may_be_spoiled(folded.main)) {
      direct = {direct_forms_,
                [self = shared_from_this(), graph] { return self->plan(graph, false, {}); }};
    }
    return std::make_shared<CpuExecutable>(host_, arenas_, std::move(program), constants_,
                                           std::move(constants), std::move(direct));
  }

  const Target& target() const { return target_; }

 private:
  const Host& host_;
  Target target_;
  std::shared_ptr<ArenaPool> arenas_;
  Mutex mutex_;
  NumberHistory history_;
  std::map<int64_t, Shape> tiles_;
  SparseStore sparse_;
  std::shared_ptr<DirectForms> direct_forms_ = std::make_shared<DirectForms>();
  std::shared_ptr<ConstantStore> constants_ = std::make_shared<ConstantStore>();
};

class CpuCompiler final : public Compiler {
 public:
  CpuCompiler(const Host& host, const Target& target)
      : planner_(std::make_shared<Planner>(host, target)) {}
  std::shared_ptr<const Executable> compile(const Graph& graph) override {
    return compile_at(graph, {});
  }
  std::shared_ptr<const Executable> compile_at(const Graph& graph,
                                               const Placement& placement) override {
    decline_unless(placement.device == Placement::kHost, "a tensor is not on the CPU");
    leave_to_matrix_units(graph, planner_->target());
    return planner_->plan(graph, true, placement);
  }

 private:
  std::shared_ptr<Planner> planner_;
};

}  // namespace

std::unique_ptr<Compiler> make_compiler(const Host& host) {
  return make_compiler_for(host, host_target());
}

std::unique_ptr<Compiler> make_compiler_for(const Host& host, const Target& target) {
  return std::make_unique<CpuCompiler>(host, target);
}

std::string details() {
  constexpr std::array kIntegerDots{"none", "pairs", "VNNI", "dotprod", "i8mm"};
  const Target& target = host_target();
  return text(
      "LLVM " LLVM_VERSION_STRING ", target ", target.cpu, ", ", 8 * target.vector_bytes,
      "-bit vectors, int8 products: ", kIntegerDots.at(static_cast<size_t>(target.integer_dot)),
      ", L1 ", target.l1_bytes >> 10, " KiB, L2 ", target.l2_bytes >> 10, " KiB");
}

}  // namespace glow::cpu
