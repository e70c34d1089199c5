// The objects in which PyTorch's quantized layers keep their weights.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <string_view>
#include <vector>

namespace glow::fusion {

using c10::IValue;
using c10::Symbol;

// What one object holds, as plain tensors and numbers. torch_glow/aten/packed.h lists the fields.
struct Unpacked {
  struct Field {
    std::string_view name;
    IValue value;          // May be another packed object.
    bool is_live = false;  // The object shares it with the user. All else is fixed for its life.
  };

  // Keeps the address from being given to another object.
  c10::weak_intrusive_ptr<torch::CustomClassHolder> object;
  std::vector<Field> fields;
};

// Whether it is the type of such an object, or of a container that may hold one.
bool holds_packed(const c10::Type& type);
bool is_packed(const IValue& value);
// The same for all the values that stand for one object.
const torch::CustomClassHolder* identity_of(const IValue& packed);

// These two are IValue::deepcopy, whose copy of a packed object would share the original's bias.
// The first takes such an object or a container of them, and the second a TorchScript module.
IValue copy_packed(const IValue& value, IValue::HashIdentityIValueMap& memo);
IValue copy_module(const IValue& module, IValue::HashIdentityIValueMap& memo);

// Each object is unpacked once. Null if it cannot be.
std::shared_ptr<const Unpacked> unpack(const IValue& packed);
// Frees what was unpacked from objects that have been dropped. It never waits.
void forget_dead_objects();

}  // namespace glow::fusion
