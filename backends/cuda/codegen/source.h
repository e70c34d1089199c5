#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "torch_glow/ir/error.h"
#include "torch_glow/ir/types.h"
#include "torch_glow/kernels/parameters.h"

namespace glow::cuda {

inline constexpr int64_t kWarp = 32;
// What a multiprocessor holds at once, of threads with up to 64 registers.
inline constexpr int64_t kResidentThreads = 1024;
// The widest access, and the alignment of every buffer that a kernel is given.
inline constexpr int64_t kVectorBytes = 16;

std::string_view type_name(DType dtype);

struct Grid {
  int64_t blocks = 1, threads = 1;
  int64_t cluster = 1;        // So many neighbouring blocks can read each other's shared memory.
  int64_t dynamic_bytes = 0;  // Of `dynamic_shared`.
  int64_t shared_bytes = 0;   // Static ones.
};

// The text of a device function, which takes its block's number, then pointers, then numbers.
struct Part : Grid {
  std::string definition;  // From the parameter list on.
  std::vector<std::string> pointer_types, number_types;
  std::vector<int64_t> numbers;
};

struct KernelText : Grid {
  // A multiprocessor has to drain before it divides its memory anew between cache and shared use.
  // So short kernels divide it as products do, which saved 4 to 15% of a convolutional network.
  bool prefers_shared = false;
  std::string definition;
  std::vector<int64_t> numbers;  // The arguments that follow all the parts' pointers.
};

// A kernel's arguments have 4,096 bytes, and each takes 8.
inline constexpr size_t kMostArguments = 512;

// One kernel whose grid holds those of the parts, one after another. They have equal clusters.
KernelText kernel_of(std::span<const std::shared_ptr<const Part>> parts, int multiprocessors);

// A part while it is written. In its text, `I` is the type of indices, `U` is its unsigned twin,
// and `block` stands for blockIdx.x.
class Source : public Grid {
 public:
  struct Pointer {
    DType dtype = DType::F32;
    bool written = false, in_vectors = false;
  };

  template <typename... Parts>
  void line(const Parts&... parts) {
    ((code_ << parts), ...);
    code_ << '\n';
  }

  // The parameter for a slot's address. Parameters are in the order of their slots.
  std::string pointer(int32_t slot, Pointer use);
  // A size or a constant, which becomes an argument once it has been seen to vary.
  std::string size(int64_t value);
  std::string constant(Literal value, DType dtype);
  // A size that is always an argument.
  std::string argument(int64_t value);
  // Says that an index, or a part of one, may be this far from 0.
  void reach(int64_t magnitude) { wide_ |= magnitude > INT32_MAX; }

  // Without a history every size is an argument, for kernels that run too seldom to specialise.
  // No step writes the slots that are `given`.
  Part finish(NumberHistory* history, const std::vector<bool>& given = {}) const;
  const std::map<int32_t, Pointer>& pointers() const { return pointers_; }

  // It calls `wait_for_earlier_kernels` before it touches what a step writes.
  bool waits_itself = false;

 private:
  struct Number {
    int64_t bits = 0;
    std::optional<DType> dtype;  // Absent for a size.
    bool is_argument = false;
  };
  std::string add(Number number);

  std::ostringstream code_;
  std::map<int32_t, Pointer> pointers_;
  std::vector<Number> numbers_;
  bool wide_ = false;
};

}  // namespace glow::cuda
