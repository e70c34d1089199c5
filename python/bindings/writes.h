// Notices writes to tensors before they are made.
#pragma once

#include <ATen/record_function.h>
#include <pybind11/pybind11.h>

#include <span>

namespace glow::python {

// While it lasts, `notice` gets the place of a tensor just before the first operator on this thread
// writes to its storage, through `.data` too. One that began later must end sooner, and on the same
// thread.
class Writes {
 public:
  Writes(std::span<const at::Tensor> tensors, std::function<void(size_t)> notice);
  Writes(const Writes&) = delete;
  Writes& operator=(const Writes&) = delete;
  ~Writes();

  // A group that sees an observer reports each of its kernels, and replays no CUDA graph.
  void set_paused(bool paused);

  // For a write by compiled code.
  static void before_direct_write(const at::Tensor& tensor);

 private:
  static std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call);
  static bool is_awaited(const c10::IValue& value);
  static void before_write(const c10::IValue& value);

  std::unordered_multimap<const c10::StorageImpl*, size_t> waiting_;
  std::function<void(size_t)> notice_;
  std::optional<at::RecordFunctionGuard> recording_;
  at::CallbackHandle callback_ = 0;
  Writes* outer_ = nullptr;
  bool is_paused_ = false;
};

void bind_writes(pybind11::module_& module);

}  // namespace glow::python
