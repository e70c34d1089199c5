#include "python/bindings/detour.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/python_variable.h>

#include "fusion/overlap.h"
#include "python/bindings/builtin.h"
#include "torch_glow/report/report.h"
#include "torch_glow/runtime/settings.h"

namespace glow::python {
namespace {

namespace py = pybind11;

bool writes_overlap(Arguments arguments, std::span<const size_t> written) {
  if (written.empty()) return false;
  TORCH_CHECK_INDEX(std::ranges::max(written) < arguments.size(), "no such argument");
  c10::SmallVector<const at::Tensor*, 16> tensors;
  for (size_t i = 0; i < arguments.size(); ++i) {
    tensors.push_back(nullptr);
    if (!THPVariable_Check(arguments[i])) continue;
    const at::Tensor& tensor = THPVariable_Unpack(arguments[i]);
    if (tensor.has_storage() && !tensor.key_set().has(c10::DispatchKey::Python) &&
        !tensor.is_nested() && tensor.storage().data() != nullptr)
      tensors[i] = &tensor;
  }
  return fusion::may_overlap_another({tensors.data(), tensors.size()}, written);
}

struct Detour {
  py::object operator()(Arguments arguments) const {
    const bool is_needed = c10::impl::TorchDispatchModeTLS::stack_len() > 0 ||
                           (!reports && Report::active != nullptr) ||
                           current_settings()->blocklist != blocklist ||
                           writes_overlap(arguments, written);
    return call_with(is_needed ? general : direct, arguments);
  }

  py::object direct, general;
  std::vector<size_t> written;
  bool reports;  // Whether `direct` tells `explain` what it runs.
  decltype(Settings::blocklist) blocklist = current_settings()->blocklist;
};

}  // namespace

void bind_detour(py::module_& module) {
  module.def("writes_overlap", [](const py::tuple& arguments, const std::vector<size_t>& written) {
    return writes_overlap(items_of(arguments), written);
  });
  module.def(
      "with_detour",
      [](py::object direct, py::object general, std::vector<size_t> written, bool reports) {
        return builtin(Detour{std::move(direct), std::move(general), std::move(written), reports});
      },
      py::arg("direct"), py::arg("general"), py::arg("written"), py::arg("reports"));
}

}  // namespace glow::python
