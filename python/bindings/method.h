// The native side of a lowered module: from Python arguments to a program and back.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include "fusion/script/program.h"
#include "python/bindings/builtin.h"

namespace glow::python {

// A program, with the module that is its first input if it has one.
class Method {
 public:
  Method(const std::shared_ptr<torch::jit::Graph>& graph, std::optional<c10::FunctionSchema> schema,
         const std::optional<torch::jit::Module>& module, pybind11::handle settings,
         const std::vector<at::Tensor>& live, std::vector<int64_t> written);

  // These two take arguments as the schema has them.
  pybind11::object call(const pybind11::args& args, const pybind11::kwargs& kwargs) const;
  pybind11::object prepare(const pybind11::args& args, const pybind11::kwargs& kwargs) const;

  pybind11::object call_on_tensors(Arguments args) const;

 private:
  pybind11::object run(std::span<const c10::IValue> inputs, bool dry = false) const;
  pybind11::object object_from(c10::IValue result) const;

  fusion::Program program_;
  std::optional<c10::FunctionSchema> schema_;
  std::optional<c10::IValue> self_;
  std::vector<int64_t> written_;  // Inputs that a failed call puts back.
  bool returns_plain_tuple_;
};

void bind_methods(pybind11::module_& module);

}  // namespace glow::python
