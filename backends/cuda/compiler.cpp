#include "backends/cuda/compiler.h"

#include <unordered_map>

#include "backends/cuda/executable.h"
#include "backends/cuda/rewrites.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/passes/fold_constants.h"
#include "torch_glow/passes/passes.h"

namespace glow::cuda {
namespace {

class CudaCompiler final : public Compiler {
 public:
  CudaCompiler(const Host& host, const Devices& devices, Gpu& gpu)
      : host_(host), shared_(new Shared{gpu, devices}) {}

  std::shared_ptr<const Executable> compile(const Graph& graph) override {
    return compile_at(graph, {});
  }

  std::shared_ptr<const Executable> compile_at(const Graph& graph,
                                               const Placement& placement) override {
    const bool on_host = placement.device == Placement::kHost;
    Gpu& gpu = shared_->gpu;
    const ContextScope scope(gpu);
    const SetupScope setup;
    const Features features = Features::from_environment();
    const Folded folded =
        fold_constants(optimize(adapt_to_gpu(graph, features), {.for_gpu = true}));

    Jit jit(gpu);
    history_.start_plan();
    const bool asserts = !on_host && may_assert_checks(graph);
    BoundProgram bound{
        Program(folded.main, folded.strides, {gpu, jit, &history_, placement, features, asserts}),
        on_host, input_footprints(graph)};
    std::map<int64_t, Binding> bindings;
    for (const Node& node : graph.nodes) {
      if (const auto* input = node.as<op::Input>()) bindings[input->index] = input->binding;
    }
    std::erase_if(constants_, [](const auto& entry) { return entry.second.expired(); });
    for (const Program::Base& base : bound.program.bases) {
      const bool is_input = base.kind == Buffer::Kind::Input;
      const bool is_folded = is_input && base.index >= folded.first_constant;
      const Binding binding =
          is_input && !is_folded && on_host ? bindings.at(base.index) : Binding::Activation;
      std::shared_ptr<Constant>& constant = bound.constants.emplace_back();
      bound.mirrored.push_back(binding == Binding::Live);
      if (is_folded) {
        const Graph& source = folded.constants[base.index - folded.first_constant];
        // It is computed once, so in full precision, whatever the switches say later.
        constant = shared_constant(
            text(source), [&] { return folding(source, {gpu, jit, nullptr, {}, features}); });
      } else if (binding == Binding::Frozen) {
        constant = shared_constant(text("input ", base.index), [&] {
          return [index = base.index, footprint = bound.footprints[base.index]](Call& call,
                                                                                Inputs inputs) {
            return call.copy_of(inputs[index], footprint, true);
          };
        });
      } else if (base.kind == Buffer::Kind::Table) {
        constant =
            std::make_shared<Constant>([table = bound.program.tables[base.index]](
                                           Call& call, Inputs) { return call.copy_of(table); });
      }
    }
    jit.compile(host_);
    return make_executable(shared_, std::move(bound));
  }

 private:
  std::shared_ptr<Constant> shared_constant(const std::string& key,
                                            const std::function<Constant::Maker()>& describe) {
    std::weak_ptr<Constant>& known = constants_[key];
    std::shared_ptr<Constant> constant = known.lock();
    if (!constant) known = constant = std::make_shared<Constant>(describe());
    return constant;
  }

  const Host& host_;
  NumberHistory history_;
  std::shared_ptr<Shared> shared_;
  std::unordered_map<std::string, std::weak_ptr<Constant>> constants_;
};

}  // namespace

std::unique_ptr<Compiler> make_gpu_compiler(const Host& host, const Devices& devices, int gpu) {
  return std::make_unique<CudaCompiler>(host, devices, Gpu::at(gpu));
}

}  // namespace glow::cuda
