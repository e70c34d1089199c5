#include "python/bindings/reports.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include "fusion/backends.h"
#include "fusion/inspect/compare.h"
#include "fusion/script/nodes.h"
#include "torch_glow/report/outline.h"
#include "torch_glow/report/profile.h"
#include "torch_glow/runtime/disk_cache.h"

namespace glow::python {
namespace {

namespace py = pybind11;

template <auto from_json>
void bind_tables(py::module_& module, const std::string& prefix) {
  module.def((prefix + "_text").c_str(),
             [](std::string_view json) { return to_text(from_json(json)); });
  module.def((prefix + "_tables").c_str(),
             [](std::string_view json) { return to_json(tables_of(from_json(json))); });
}

}  // namespace

void bind_reports(py::module_& module) {
  // Calls `action`, and returns its result with the report of what it ran.
  module.def("observe", [](const py::function& action) {
    Report report;
    const Report::Scope scope(&report);
    const py::object result = action();
    return py::make_tuple(result, to_json(report));
  });
  bind_tables<report_from_json>(module, "report");
  module.def("report_dot", [](std::string_view json) { return to_dot(report_from_json(json)); });

  py::class_<Profiler>(module, "Profiler")
      .def(py::init<>())
      .def("stop", &Profiler::stop)
      .def("json", [](const Profiler& profiler) { return to_json(profiler.profile()); });
  bind_tables<profile_from_json>(module, "profile");

  module.def("difference", torch::wrap_pybind_function(
                               [](const at::Tensor& ours, const at::Tensor& theirs, bool as_half) {
                                 const fusion::Comparison comparison =
                                     fusion::compare(ours, theirs, {.as_half = as_half});
                                 return comparison.agrees ? std::string() : comparison.summary;
                               }));
  // The nodes that this thread traces from now on remember this module.
  module.def("trace_as_module", [](const std::string& path) {
    if (const auto& state = torch::jit::tracer::getTracingState())
      state->graph->set_current_scope(fusion::scope_of_module(path));
  });
  module.attr("VERSION") = GLOW_VERSION;
  module.def("backend_details", fusion::backend_details);
  module.def("cache_folder", [] { return py::bytes(DiskCache().folder().string()); });
}

}  // namespace glow::python
