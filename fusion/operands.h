// Gathers all that a group reads on one call: its inputs, module attributes and tensor constants.
#pragma once

#include <c10/util/SmallVector.h>
#include <c10/util/hash.h>

#include <forward_list>
#include <optional>
#include <span>

#include "fusion/packed.h"
#include "torch_glow/ir/graph.h"

namespace glow::fusion {

using Inputs = std::span<const IValue* const>;
using Outputs = c10::SmallVector<at::Tensor, 4>;

// Two calls with equal keys are served by one plan.
using Key = c10::SmallVector<int64_t, 64>;
struct KeyHash {
  size_t operator()(const Key& key) const { return c10::hash<c10::IntArrayRef>()(key); }
};

// For a quantized type, that of its codes.
std::optional<DType> dtype_of(at::ScalarType type);
at::ScalarType scalar_type_of(DType dtype);

// A value of the group's graph that comes from outside it.
struct Source {
  enum class Kind : uint8_t { Input, Attribute, Constant };

  Kind kind = Kind::Input;
  Binding binding = Binding::Activation;
  size_t holder = 0, slot = 0;  // Of an attribute: the source that is its object, and its place.
  IValue constant;
  // It is a 0-dim tensor that the plan reads as a number, so that sizes may depend on it.
  bool is_number = false;
  bool is_owner = false;  // It is a parameter, whose memory stands for the model.
};

// The sources' values on one call. It points into the inputs and the sources.
class Operands {
 public:
  Operands() = default;
  // If `is_snapshot`, it copies what the user could still change in a packed object.
  Operands(std::span<const Source> sources, Inputs inputs, bool is_snapshot = false);
  Operands(const Operands&) = delete;

  c10::SmallVector<const IValue*, 16> values;  // One for each source.
  // The packed objects in those, each after any that it holds.
  std::vector<std::shared_ptr<const Unpacked>> packed;
  // The objects' tensors, whose places are then the same for all calls with these objects, and then
  // the values' in order. A quantized tensor is followed by its scale and its zero point.
  c10::SmallVector<const at::Tensor*, 16> tensors;
  Key key;
  // What the plans belong to: the first other object among the inputs, or a parameter's storage.
  c10::intrusive_ptr_target* owner = nullptr;
  const char* obstacle = nullptr;  // Why no backend can take them.
  bool needs_gradient = false;
  std::optional<c10::Device> device;  // Of all the tensors but the numbers.

 private:
  void add(const IValue& value, bool is_number);
  void add_tensor(const at::Tensor& tensor, bool is_number);
  void add_parameters(const at::Tensor& quantized);
  void add_packed(const IValue& object);
  void add_packed_tensors(bool is_snapshot);

  // Held, because another thread may assign to an attribute during the call.
  c10::SmallVector<IValue, 16> attributes_;
  std::forward_list<at::Tensor> made_;
};

struct Sources {
  std::vector<Source> varying;  // The inputs come first.
  std::vector<Source> frozen;   // The numbers come last, so that they do not move the weights.
  size_t frozen_numbers = 0;
};

bool is_number(const at::Tensor& tensor, bool source_is_number);

inline constexpr const char* kSeveralDevices = "the tensors are on several devices";

// Why this thread's state keeps backends from running, or null.
const char* thread_obstacle();

}  // namespace glow::fusion
