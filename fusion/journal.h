// What a call has overwritten, so that a failure can put it back.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

namespace glow::fusion {

// While it lasts, plans and interpreted graphs on this thread tell it what they are about to write.
class Journal {
 public:
  explicit Journal(std::vector<at::Tensor> tensors);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  // Null if there is none.
  static Journal* innermost();

  bool watches(const at::Tensor& tensor) const;
  // These do nothing for memory that it does not watch.
  void before_write(const at::Tensor& part);
  void before_write_near(const at::Tensor& tensor);  // Anywhere in its storage.
  void before_any_write();

  // Gives the tensors the elements that they had at its start.
  void undo() const;

 private:
  void keep(at::Tensor tensor);

  std::vector<at::Tensor> watched_;                      // Those of which it has no whole copy.
  std::vector<std::pair<at::Tensor, at::Tensor>> kept_;  // Places, and what was in them.
  int64_t budget_ = 0;  // The bytes that parts may still take, before whole copies are cheaper.
  Journal* outer_ = nullptr;
};

// Hears of each tensor that a plan is about to write with no operator, which an observer would
// miss.
using WriteListener = void (*)(const at::Tensor&);
void set_write_listener(WriteListener listener);
void before_direct_write(const at::Tensor& tensor);

}  // namespace glow::fusion
