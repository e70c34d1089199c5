#include "fusion/shared_compiler.h"

#include <algorithm>

#include "fusion/backends.h"
#include "torch_glow/runtime/mutex.h"

namespace glow::fusion {
namespace {

class SharedCompiler final : public Compiler {
 public:
  SharedCompiler(const Settings& settings, std::span<const at::Tensor* const> weights)
      : settings_(settings), compiler_(make_compiler(settings)) {
    for (const at::Tensor* weight : weights) weights_.push_back(*weight);
  }

  bool serves(const Settings& settings, std::span<const at::Tensor* const> weights) const {
    const auto same = [](const at::Tensor& own, const at::Tensor* other) {
      return own.is_same(*other);
    };
    return std::ranges::equal(weights_, weights, same) && same_code(settings, settings_);
  }

  std::shared_ptr<const Executable> compile(const Graph& graph) override {
    return compile_at(graph, {});
  }

  std::shared_ptr<const Executable> compile_at(const Graph& graph,
                                               const Placement& placement) override {
    const std::scoped_lock lock(mutex_);
    return compiler_->compile_at(graph, placement);
  }

 private:
  Settings settings_;
  std::vector<at::Tensor> weights_;
  Mutex mutex_;
  std::unique_ptr<Compiler> compiler_;
};

struct SharedCompilers {
  Mutex mutex;
  std::vector<std::weak_ptr<SharedCompiler>> known;
};

// Made on loading, since a child of fork would wait for ever for a half-made local static.
SharedCompilers& shared_compilers = *new SharedCompilers;

}  // namespace

std::shared_ptr<Compiler> shared_compiler(const Settings& settings,
                                          std::span<const at::Tensor* const> weights) {
  if (weights.empty()) return make_compiler(settings);
  auto& [mutex, known] = shared_compilers;
  // Freeing a tensor may take the GIL, so no compiler is let go while the lock is held.
  std::vector<std::shared_ptr<SharedCompiler>> alive;
  const std::scoped_lock lock(mutex);
  std::erase_if(known, [](const auto& weak) { return weak.expired(); });
  for (const auto& weak : known) {
    const auto& compiler = alive.emplace_back(weak.lock());
    if (compiler && compiler->serves(settings, weights)) return compiler;
  }
  auto compiler = std::make_shared<SharedCompiler>(settings, weights);
  known.push_back(compiler);
  return compiler;
}

}  // namespace glow::fusion
