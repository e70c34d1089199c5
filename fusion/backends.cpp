#include "fusion/backends.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/libraries/loader.h"
#include "backends/interpreter/backend.h"
#include "fusion/device_list.h"
#include "fusion/host.h"
#include "quantization/convert_to_fp16.h"
#include "quantization/use_integers.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"

namespace glow::fusion {
namespace {

struct Backend {
  std::string_view name;
  std::unique_ptr<Compiler> (*make)(const Settings&);
  std::string (*details)() = nullptr;
  bool multiplies_integers = true;
  void (*expect_usable)() = nullptr;  // Throws Unsupported.
};

const Devices& cuda_devices() {
  cuda::expect_libraries();
  const Devices* stand_in = cuda::stand_in_devices();
  return stand_in != nullptr ? *stand_in : torch_devices();
}

template <MakeCompiler make>
std::unique_ptr<Compiler> on_host(const Settings& /*settings*/) {
  return make(torch_host());
}

std::unique_ptr<Compiler> on_gpus(const Settings& settings) {
  const auto listed = listed_devices(settings, "cuda");
  decline_unless(!listed || !listed->empty(), "no GPU is among the available devices");
  return cuda::make_compiler(torch_host(), cuda_devices(),
                             {listed.value_or(std::vector<int>{}),
                              static_cast<int>(settings.num_devices), settings.saturate_host});
}

constexpr Backend kBackends[] = {
    {"Interpreter", on_host<interpreter::make_compiler>},
#ifdef GLOW_HAS_CPU_BACKEND
    {"CPU", on_host<cpu::make_compiler>, cpu::details},
#endif
    {"CUDA", on_gpus, cuda::details, false, [] { cuda_devices(); }},
};

class Pipeline final : public Compiler {
 public:
  explicit Pipeline(Settings settings) : settings_(std::move(settings)) {}

  std::shared_ptr<const Executable> compile(const Graph& graph) override {
    return compile_at(graph, {});
  }

  std::shared_ptr<const Executable> compile_at(const Graph& graph,
                                               const Placement& placement) override {
    const std::string name = backend_name(settings_, placement);
    const auto* backend = std::ranges::find(kBackends, name, &Backend::name);
    decline_unless(backend != std::end(kBackends), "the ", name, " backend is not built");
    std::unique_ptr<Compiler>& compiler = compilers_[backend - kBackends];
    if (!compiler) compiler = backend->make(settings_);

    if (should_dump("lowered")) dump("lowered", text(graph));
    const bool integers = backend->multiplies_integers;
    decline_unless(integers || std::ranges::none_of(graph.nodes, is_integer_product),
                   "the backend has no int8 products");
    Graph rewritten = integers ? use_integers(graph, placement.frozen) : graph;
    if (settings_.convert_to_fp16) rewritten = convert_to_fp16(rewritten, settings_.clip_fp16);
    return compiler->compile_at(rewritten, placement);
  }

 private:
  Settings settings_;
  std::array<std::unique_ptr<Compiler>, std::size(kBackends)> compilers_;
};

}  // namespace

std::vector<std::string> built_backends() {
  std::vector<std::string> names;
  for (const Backend& backend : kBackends) names.emplace_back(backend.name);
  return names;
}

std::string backend_obstacle(std::string_view name) {
  const auto* found = std::ranges::find(kBackends, name, &Backend::name);
  try {
    if (found != std::end(kBackends) && found->expect_usable != nullptr) found->expect_usable();
    return {};
  } catch (const Unsupported& missing) {
    return missing.what();
  }
}

std::string backend_details(std::string_view name) {
  const auto* found = std::ranges::find(kBackends, name, &Backend::name);
  return found != std::end(kBackends) && found->details != nullptr ? found->details() : "";
}

std::string backend_name(const Settings& settings, const Placement& placement) {
  if (settings.backend != "Auto") return settings.backend;
  return placement.device == Placement::kHost ? "CPU" : "CUDA";
}

std::unique_ptr<Compiler> make_compiler(const Settings& settings) {
  return std::make_unique<Pipeline>(settings);
}

}  // namespace glow::fusion
