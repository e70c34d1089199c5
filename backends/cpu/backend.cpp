#include "backends/cpu/backend.h"

#include <unordered_map>

#include "backends/cpu/constants.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/passes/fold_constants.h"
#include "torch_glow/passes/passes.h"

namespace glow::cpu {
namespace {

// Compiles the graph without Winograd's algorithm.
using DirectPlanner = std::function<std::shared_ptr<const Executable>()>;

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const Host& host, std::shared_ptr<ArenaPool> arenas, Program program,
                std::vector<std::shared_ptr<Constant>> constants, DirectPlanner planner)
      : host_(host),
        arenas_(std::move(arenas)),
        program_(std::move(program)),
        constants_(std::move(constants)),
        planner_(std::move(planner)) {}

  bool run(std::span<const void* const> inputs, std::span<void* const> outputs,
           int threads) const override {
    Constants::View storage;
    const Constants::View& constants =
        constants_.current(host_, *arenas_, inputs, threads, storage);
    const Program::Outcome outcome =
        program_.run(host_, *arenas_, {inputs, constants.pointers, outputs}, threads);
    if (outcome != Program::Outcome::Spoiled) return outcome == Program::Outcome::Done;
    return direct().run(inputs, outputs, threads);
  }

  std::vector<std::string> kernels() const override { return program_.kernels(); }

 private:
  const Executable& direct() const {
    const std::lock_guard lock(mutex_);
    if (!direct_) direct_ = planner_();
    return *direct_;
  }

  const Host& host_;
  std::shared_ptr<ArenaPool> arenas_;
  Program program_;
  Constants constants_;
  DirectPlanner planner_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Executable> direct_;
};

bool uses_winograd(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.is<op::Conv>() && !node.as<op::Conv>()->tile.empty();
  });
}

// What a group's plans share. Plans keep it alive, since one may compile its direct form when it
// runs.
class Planner : public std::enable_shared_from_this<Planner> {
 public:
  Planner(const Host& host, Target target)
      : host_(host), target_(std::move(target)), arenas_(std::make_shared<ArenaPool>(host)) {}

  std::shared_ptr<const Executable> plan(const Graph& graph, bool winograd) {
    const std::lock_guard lock(mutex_);
    const Folded folded = fold_constants(optimize(graph, {target_.panel_bytes(), winograd}));
    Jit jit(target_);
    std::erase_if(constants_, [](const auto& entry) { return entry.second.expired(); });
    std::vector<std::shared_ptr<Constant>> constants;
    for (const Graph& source : folded.constants) {
      std::weak_ptr<Constant>& known = constants_[text(source)];
      std::shared_ptr<Constant> constant = known.lock();
      if (!constant) known = constant = std::make_shared<Constant>(source, jit);
      constants.push_back(std::move(constant));
    }
    history_.start_plan();
    Program program(folded.main, folded.strides, folded.first_constant, {jit, &history_});
    jit.compile(host_);

    DirectPlanner direct;
    if (uses_winograd(folded.main))
      direct = [self = shared_from_this(), graph] { return self->plan(graph, false); };
    return std::make_shared<CpuExecutable>(host_, arenas_, std::move(program), std::move(constants),
                                           std::move(direct));
  }

 private:
  const Host& host_;
  Target target_;
  std::shared_ptr<ArenaPool> arenas_;
  std::mutex mutex_;
  NumberHistory history_;
  std::unordered_map<std::string, std::weak_ptr<Constant>> constants_;
};

class CpuCompiler final : public Compiler {
 public:
  CpuCompiler(const Host& host, const Target& target)
      : planner_(std::make_shared<Planner>(host, target)) {}
  std::shared_ptr<const Executable> compile(const Graph& graph) override {
    return planner_->plan(graph, true);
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

}  // namespace glow::cpu
