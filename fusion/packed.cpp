#include "fusion/packed.h"

#include <ATen/core/class_type.h>
#include <ATen/core/function.h>
#include <ATen/core/grad_mode.h>
#include <ATen/native/quantized/cpu/fbgemm_utils.h>

#include <algorithm>
#include <array>
#include <typeinfo>
#include <unordered_map>

#include "fusion/modes.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/runtime/mutex.h"

namespace glow::fusion {
namespace {

using Fields = std::vector<Unpacked::Field>;

constexpr auto kPackedClasses = std::to_array<std::string_view>(
    {"LinearPackedParamsBase", "Conv2dPackedParamsBase", "Conv3dPackedParamsBase",
     "EmbeddingPackedParamsBase", "CellParamsBase"});

struct UnpackedObjects {
  Mutex mutex;
  std::unordered_map<const torch::CustomClassHolder*, std::shared_ptr<const Unpacked>> all;
};

// Made on loading, since a child of fork would wait for ever for a half-made local static.
UnpackedObjects& unpacked_objects = *new UnpackedObjects;

c10::intrusive_ptr<torch::CustomClassHolder> holder_of(const IValue& packed) {
  return packed.toObjectRef().getSlot(0).toCapsule();
}

void add_codes(const at::Tensor& weight, Fields& fields) {
  decline_unless(weight.scalar_type() == at::kQInt8, "the weights are not qint8");
  const at::Tensor codes = weight.int_repr();
  const auto per_output = [&](auto number) {
    return codes.new_full({codes.size(0)}, number, at::kDouble);
  };
  const bool is_uniform = weight.qscheme() == at::kPerTensorAffine;
  const at::Tensor scales =
      is_uniform ? per_output(weight.q_scale()) : weight.q_per_channel_scales();
  const at::Tensor zero_points =
      is_uniform ? per_output(weight.q_zero_point()) : weight.q_per_channel_zero_points();
  fields.push_back({"weight", codes});
  fields.push_back({"scale", scales.to(at::kFloat, false, true)});
  if (zero_points.any().item<bool>())
    fields.push_back({"zero_point", zero_points.to(at::kInt, false, true)});
}

template <typename Layer>
Fields weights_of(Layer& layer) {
  const auto [weight, bias] = layer.unpack();
  Fields fields{
      {"qnnpack", std::string_view(typeid(layer).name()).find("Qnnp") != std::string_view::npos}};
  if (weight.is_quantized()) {
    add_codes(weight, fields);
  } else {
    fields.push_back({"weight", weight.to(at::kHalf)});
  }
  if (bias && bias->defined()) {
    decline_unless(bias->scalar_type() == at::kFloat, "the bias is not float32");
    fields.push_back({"bias", bias->detach(), true});
  }
  return fields;
}

template <int kAxes>
Fields convolution_of(ConvPackedParamsBase<kAxes>& layer) {
  Fields fields = weights_of(layer);
  fields.insert(fields.end(), {{"stride", layer.stride().copy()},
                               {"padding", layer.padding().copy()},
                               {"dilation", layer.dilation().copy()},
                               {"groups", layer.groups()},
                               {"transposed", layer.transpose()}});
  return fields;
}

// No header declares a recurrent layer's class, so it is read as it is saved: its kind, tensors,
// floats, integers and linear layers.
Fields recurrence_of(const IValue& packed) {
  const IValue state = packed.toObjectRef().type()->getMethod("__getstate__")({packed});
  const std::vector<IValue> parts = state.toTupleRef().elements().vec();
  const auto integers = parts.at(3).toListRef(), layers = parts.at(4).toListRef();
  decline_unless(layers.size() == 2, "the layer is of an old kind");
  return {{"input", layers[0]},
          {"hidden", layers[1]},
          {"reduce_range", !integers.empty() && integers[0].toInt() != 0}};
}

Fields fields_of(const IValue& packed) {
  const LastingMode lasting;
  torch::CustomClassHolder* holder = holder_of(packed).get();
  if (auto* layer = dynamic_cast<LinearPackedParamsBase*>(holder)) return weights_of(*layer);
  if (auto* layer = dynamic_cast<ConvPackedParamsBase<2>*>(holder)) return convolution_of(*layer);
  if (auto* layer = dynamic_cast<ConvPackedParamsBase<3>*>(holder)) return convolution_of(*layer);
  if (auto* table = dynamic_cast<PackedEmbeddingBagWeight*>(holder))
    return {{"weight", table->packed_w}, {"bits", table->bit_rate()}};
  return recurrence_of(packed);
}

}  // namespace

bool holds_packed(const c10::Type& type) {
  const auto* object = type.castRaw<c10::ClassType>();
  if (!object) {
    return std::ranges::any_of(type.containedTypes(),
                               [](const auto& item) { return holds_packed(*item); });
  }
  const std::optional<c10::QualifiedName>& name = object->name();
  return name &&
         (name->prefix() == "__torch__.torch.classes.quantized" ||
          name->prefix() == "__torch__.torch.classes.rnn") &&
         std::ranges::count(kPackedClasses, name->name()) > 0;
}

bool is_packed(const IValue& value) {
  if (!value.isObject()) return false;
  const c10::ivalue::Object& object = value.toObjectRef();
  return object.slots().size() == 1 && object.getSlot(0).isCapsule() &&
         holds_packed(*object.type());
}

const torch::CustomClassHolder* identity_of(const IValue& packed) {
  return holder_of(packed).get();
}

IValue copy_packed(const IValue& value, IValue::HashIdentityIValueMap& memo) {
  const LastingMode lasting;
  const at::NoGradGuard no_gradients;
  value.visit([&](const IValue& part) {
    if (!is_packed(part) || memo.contains(part)) return false;
    // A table shares nothing that can be written, and its saved form cannot be cloned.
    if (dynamic_cast<const PackedEmbeddingBagWeight*>(identity_of(part)))
      return memo.emplace(part, part).second;
    const c10::ClassTypePtr type = part.toObjectRef().type();
    const IValue state = copy_packed(type->getMethod("__getstate__")({part}), memo);
    const auto copy = c10::ivalue::Object::create(c10::StrongTypePtr(nullptr, type), 1);
    type->getMethod("__setstate__")({copy, state});
    memo.emplace(part, copy);
    return true;
  });
  return value.deepcopy(memo);
}

// The objects are copied afterwards, since a quantized convolution copies itself without the memo.
IValue copy_module(const IValue& module, IValue::HashIdentityIValueMap& memo) {
  module.visit([&](const IValue& part) {
    if (is_packed(part)) memo.emplace(part, part);
    return false;
  });
  IValue twin = module.deepcopy(memo);
  IValue::HashIdentityIValueMap copies;
  twin.visit([&](const IValue& part) {
    if (!part.isObject()) return false;
    const auto object = part.toObject();
    for (size_t slot = 0; slot < object->slots().size(); ++slot) {
      if (holds_packed(*object->type()->getAttribute(slot)))
        object->setSlot(slot, copy_packed(object->getSlot(slot), copies));
    }
    return false;
  });
  return twin;
}

std::shared_ptr<const Unpacked> unpack(const IValue& packed) {
  const auto holder = holder_of(packed);
  {
    const std::scoped_lock lock(unpacked_objects.mutex);
    const auto found = unpacked_objects.all.find(holder.get());
    if (found != unpacked_objects.all.end()) return found->second;
  }
  forget_dead_objects();
  std::shared_ptr<const Unpacked> contents;
  try {
    contents = std::make_shared<Unpacked>(
        Unpacked{c10::weak_intrusive_ptr<torch::CustomClassHolder>(holder), fields_of(packed)});
  } catch (const Unsupported&) {
    return nullptr;
  } catch (const c10::Error&) {
    return nullptr;
  }
  const std::scoped_lock lock(unpacked_objects.mutex);
  return unpacked_objects.all.emplace(holder.get(), contents).first->second;
}

void forget_dead_objects() {
  // Freeing a tensor may take the GIL, so nothing is let go while the lock is held.
  std::vector<std::shared_ptr<const Unpacked>> dead;
  const std::unique_lock lock(unpacked_objects.mutex, std::try_to_lock);
  if (!lock) return;
  std::erase_if(unpacked_objects.all, [&](const auto& entry) {
    const bool is_dead = entry.second->object.expired();
    if (is_dead) dead.push_back(entry.second);
    return is_dead;
  });
}

}  // namespace glow::fusion
