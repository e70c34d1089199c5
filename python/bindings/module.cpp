#include <torch/csrc/jit/python/pybind.h>

#include "fusion/backends.h"
#include "fusion/checks.h"
#include "fusion/device_list.h"
#include "fusion/group.h"
#include "fusion/script/activation.h"
#include "fusion/script/effects.h"
#include "fusion/script/pass.h"
#include "python/bindings/attributes.h"
#include "python/bindings/copies.h"
#include "python/bindings/detour.h"
#include "python/bindings/form.h"
#include "python/bindings/fx.h"
#include "python/bindings/gil.h"
#include "python/bindings/interrupts.h"
#include "python/bindings/layouts.h"
#include "python/bindings/marks.h"
#include "python/bindings/method.h"
#include "python/bindings/reports.h"
#include "python/bindings/saved.h"
#include "python/bindings/settings.h"
#include "python/bindings/shortcut.h"
#include "python/bindings/state.h"
#include "python/bindings/watchers.h"
#include "python/bindings/writes.h"
#include "torch_glow/aten/lowering.h"
#include "torch_glow/runtime/counters.h"
#include "torch_glow/runtime/mutex.h"

namespace glow::python {
namespace {

namespace py = pybind11;

py::dict stats() {
  py::dict values;
#define GLOW_STAT(name) values[#name] = counters.name.load();
  GLOW_COUNTERS(GLOW_STAT)
#undef GLOW_STAT
  return values;
}

py::list list_devices() {
  py::list devices;
  for (const auto& [type, index, model, free, total] : fusion::list_devices(*current_settings()))
    devices.append(py::make_tuple(type, index, model, free, total));
  return devices;
}

void fuse_in_place(const std::shared_ptr<torch::jit::Graph>& graph,
                   std::optional<std::vector<std::string>> kinds) {
  fusion::fuse(graph, {.settings = current_settings(), .kinds = std::move(kinds)});
}

bool is_tensor_constant(torch::jit::Node* node) {
  const auto value = torch::jit::toIValue(node->output());
  return value && value->isTensor() && !value->unsafeToTensorImpl()->is_wrapped_number();
}

// Nothing tells of a model's end, so the garbage collector's rounds stand in for it.
void on_collection(std::string_view phase, const py::dict& details) {
  if (phase == "stop") fusion::Group::forget_dead_modules(details["generation"].cast<int>() == 2);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("get_settings", [] { return to_dict(*current_settings()); });
  module.def("set_settings",
             [](py::handle value) { fusion::apply_settings(settings_from(value)); });
  module.def("built_backends", fusion::built_backends);
  module.def("check_backend", fusion::check_backend);
  module.def("check_operators",
             [](const std::vector<std::string>& names) { fusion::check_operators(names); });
  module.def("check_count", fusion::check_count);
  module.def("checked_settings", [](py::handle wanted, py::handle good) {
    return to_dict(fusion::checked_settings(settings_from(wanted), settings_from(good)));
  });
  module.def("list_devices", list_devices);
  module.def("available_indices", [] { return fusion::available_indices(*current_settings()); });
  module.def("has_rule", aten::has_rule);
  module.def("stats", stats);
  module.def("fuse", fuse_in_place);
  module.def(
      "is_node_supported", [](torch::jit::Node* node) { return fusion::is_node_supported(node); },
      py::arg("node").none(false));
  module.def("is_tensor_constant", is_tensor_constant);
  module.def("write_roots", fusion::write_roots);
  module.def("count_fallback", [] { ++counters.fallback_runs; });
  module.attr("GUARD_FAILED") = fusion::GuardFailed::kMessage;
  module.attr("MOST_GROUP_NODES") = fusion::kMostGroupNodes;
  Mutex::set_lender(lend_gil);
  watch_interrupts();
  bind_attributes(module);
  bind_copies(module);
  bind_fx(module);
  bind_detour(module);
  bind_form(module);
  bind_layouts(module);
  bind_marks(module);
  bind_methods(module);
  bind_shortcut(module);
  bind_state(module);
  bind_saved(module);
  bind_reports(module);
  bind_watchers(module);
  bind_writes(module);
  py::module_::import("gc").attr("callbacks").attr("append")(py::cpp_function(on_collection));
}

}  // namespace glow::python
