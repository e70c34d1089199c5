#include "tools/run/values.h"

#include <ATen/core/jit_type.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/jit/serialization/export.h>
#include <torch/csrc/jit/serialization/pickler.h>

#include <algorithm>

#include "torch_glow/ir/error.h"

namespace glow::run {
namespace {

Difference compare_leaf(const std::string& name, const IValue& ours, const IValue& theirs,
                        const fusion::Tolerance& tolerance) {
  const auto is_numeric = [](const IValue& value) { return value.isTensor() || value.isDouble(); };
  if (!is_numeric(ours) || !is_numeric(theirs)) {
    const std::string left = text(ours), right = text(theirs);
    return {name, left == right, 0, left == right ? "equal" : left + ", and PyTorch has " + right};
  }
  const auto tensor = [](const IValue& value) {
    return value.isTensor() ? value.toTensor() : at::scalar_tensor(value.toDouble(), at::kDouble);
  };
  const fusion::Comparison found = fusion::compare(tensor(ours), tensor(theirs), tolerance);
  return {name, found.agrees, found.largest_error, found.summary};
}

}  // namespace

c10::ArrayRef<IValue> items_of(const IValue& sequence) {
  return sequence.isList() ? sequence.toListRef() : sequence.toTupleRef().elements().asArrayRef();
}

void add_leaves(const std::string& name, const IValue& value, NamedValues& leaves) {
  if (value.isList() || value.isTuple()) {
    size_t index = 0;
    for (const IValue& item : items_of(value))
      add_leaves(text(name, '[', index++, ']'), item, leaves);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      add_leaves(text(name, '[', entry.key(), ']'), entry.value(), leaves);
    }
  } else if (value.isObject()) {
    const c10::ivalue::Object& object = value.toObjectRef();
    for (size_t i = 0; i < object.slots().size(); ++i) {
      add_leaves(name + '.' + object.type()->getAttributeName(i), object.getSlot(i), leaves);
    }
  } else {
    leaves.emplace_back(name, value);
  }
}

std::vector<Leaf> describe(const NamedValues& leaves) {
  std::vector<Leaf> described;
  for (const auto& [name, value] : leaves) {
    if (value.isTensor() && value.toTensor().defined() && !value.toTensor().is_nested()) {
      const at::Tensor& tensor = value.toTensor();
      described.push_back({name, std::string(c10::getDtypeNames(tensor.scalar_type()).first),
                           tensor.sizes().vec()});
    } else {
      described.push_back({name, value.type()->annotation_str()});
    }
  }
  return described;
}

std::vector<Difference> compare(const NamedValues& ours, const NamedValues& theirs,
                                const fusion::Tolerance& tolerance) {
  if (!std::ranges::equal(ours, theirs, [](auto& a, auto& b) { return a.first == b.first; })) {
    return {{"result", false, 0, "its items are not PyTorch's"}};
  }
  std::vector<Difference> found;
  for (size_t i = 0; i < ours.size(); ++i) {
    found.push_back(compare_leaf(ours[i].first, ours[i].second, theirs[i].second, tolerance));
  }
  return found;
}

IValue conformed(const IValue& value, const c10::TypePtr& type) {
  if (const auto optional = type->cast<c10::OptionalType>()) {
    return conformed(value, optional->getElementType());
  }
  if (value.isInt() && type->kind() == c10::TypeKind::FloatType) {
    return static_cast<double>(value.toInt());
  }
  const bool is_any = type->kind() == c10::TypeKind::AnyType;
  const auto part = [&](size_t index) { return is_any ? type : type->containedType(index); };
  bool fits = true;
  const auto conform = [&](const IValue& item, size_t index) {
    IValue result = conformed(item, part(index));
    fits &= result.type()->isSubtypeOf(*part(index));
    return result;
  };
  if (value.isGenericDict() && (is_any || type->kind() == c10::TypeKind::DictType)) {
    c10::impl::GenericDict dict(part(0), part(1));
    for (const auto& entry : value.toGenericDict()) {
      dict.insert(conform(entry.key(), 0), conform(entry.value(), 1));
    }
    return fits ? dict : value;
  }
  if (!value.isList() && !value.isTuple()) return value;
  const c10::ArrayRef<IValue> items = items_of(value);
  if (is_any ? value.isList() : type->kind() == c10::TypeKind::ListType) {
    c10::impl::GenericList list(part(0));
    for (const IValue& item : items) list.push_back(conform(item, 0));
    return fits ? list : value;
  }
  const auto tuple = type->cast<c10::TupleType>();
  if (!is_any && !(tuple && tuple->elements().size() == items.size())) return value;
  std::vector<IValue> elements;
  for (const IValue& item : items) elements.push_back(conform(item, elements.size()));
  if (!fits) return value;
  return tuple && tuple->name() ? c10::ivalue::Tuple::createNamed(std::move(elements), tuple)
                                : c10::ivalue::Tuple::create(std::move(elements));
}

std::string saved_bytes(const IValue& value) {
  std::string pickle, file;
  torch::jit::Pickler pickler([&](const char* bytes, size_t count) { pickle.append(bytes, count); },
                              nullptr, nullptr, nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(conformed(value, c10::AnyType::get()));
  pickler.stop();
  caffe2::serialize::PyTorchStreamWriter archive([&](const void* bytes, size_t count) {
    file.append(static_cast<const char*>(bytes), count);
    return count;
  });
  torch::jit::writeArchiveAndTensors("data", pickle.data(), pickle.size(), pickler.tensorData(),
                                     archive);
  archive.writeEndOfFile();
  return file;
}

}  // namespace glow::run
