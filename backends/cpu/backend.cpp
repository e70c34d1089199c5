#include "backends/cpu/backend.h"

#include <unordered_map>

#include "backends/cpu/constants.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/passes/fold_constants.h"
#include "torch_glow/passes/passes.h"

namespace glow::cpu {
namespace {

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const Host& host, std::shared_ptr<ArenaPool> arenas, Program program,
                std::vector<std::shared_ptr<Constant>> constants)
      : host_(host),
        arenas_(std::move(arenas)),
        program_(std::move(program)),
        constants_(std::move(constants)) {}

  bool run(std::span<const void* const> inputs, std::span<void* const> outputs,
           int threads) const override {
    Constants::View storage;
    const Constants::View& constants =
        constants_.current(host_, *arenas_, inputs, threads, storage);
    return program_.run(host_, *arenas_, {inputs, constants.pointers, outputs}, threads);
  }

  std::vector<std::string> kernels() const override { return program_.kernels(); }

 private:
  const Host& host_;
  std::shared_ptr<ArenaPool> arenas_;
  Program program_;
  Constants constants_;
};

class CpuCompiler final : public Compiler {
 public:
  CpuCompiler(const Host& host, Target target)
      : host_(host), target_(std::move(target)), arenas_(std::make_shared<ArenaPool>(host)) {}

  std::shared_ptr<const Executable> compile(const Graph& graph) override {
    const Folded folded = fold_constants(optimize(graph, {target_.panel_bytes()}));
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
    Program program(folded.main, folded.first_constant, {jit, &history_});
    jit.compile(host_);
    return std::make_shared<CpuExecutable>(host_, arenas_, std::move(program),
                                           std::move(constants));
  }

 private:
  const Host& host_;
  Target target_;
  std::shared_ptr<ArenaPool> arenas_;
  NumberHistory history_;
  std::unordered_map<std::string, std::weak_ptr<Constant>> constants_;
};

}  // namespace

std::unique_ptr<Compiler> make_compiler(const Host& host) {
  return make_compiler_for(host, host_target());
}

std::unique_ptr<Compiler> make_compiler_for(const Host& host, const Target& target) {
  return std::make_unique<CpuCompiler>(host, target);
}

}  // namespace glow::cpu
