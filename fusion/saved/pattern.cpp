#include "fusion/saved/pattern.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <bit>
#include <sstream>

namespace glow::fusion {
namespace {

using c10::IValue;

// Of a tuple, a list or a dict. They live as long as it does.
std::optional<c10::SmallVector<const IValue*, 8>> parts_of(const IValue& value) {
  c10::SmallVector<const IValue*, 8> parts;
  if (value.isTuple()) {
    for (const IValue& item : value.toTupleRef().elements()) parts.push_back(&item);
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) parts.push_back(&item);
  } else if (value.isGenericDict()) {
    const auto* dict = static_cast<const c10::detail::DictImpl*>(value.internalToPointer());
    for (const auto& [key, item] : dict->dict) parts.append({&key, &item});
  } else {
    return std::nullopt;
  }
  return parts;
}

void collect_leaves(const IValue& value, std::vector<IValue>& leaves) {
  const auto parts = parts_of(value);
  if (!parts) return leaves.push_back(value);
  for (const IValue* part : *parts) collect_leaves(*part, leaves);
}

bool same_kind(const at::Tensor& example, const at::Tensor& given) {
  return given.defined() && given.layout() == at::kStrided && !given.is_nested() &&
         given.scalar_type() == example.scalar_type() && given.dim() == example.dim() &&
         given.device() == example.device();
}

bool same_constant(const IValue& a, const IValue& b) {
  if (a.isDouble() && b.isDouble())
    return std::bit_cast<int64_t>(a.toDouble()) == std::bit_cast<int64_t>(b.toDouble());
  return a.type()->kind() == b.type()->kind() && a == b;
}

bool has_layout(const at::Tensor& tensor, c10::IntArrayRef layout) {
  const auto rank = static_cast<size_t>(tensor.dim());
  return tensor.sizes() == layout.slice(0, rank) && tensor.strides() == layout.slice(rank, rank) &&
         tensor.storage_offset() == layout.back();
}

}  // namespace

Pattern::Pattern(const Record& record)
    : arguments_(items_of(field(record, "arguments"))),
      distinct_(field(record, "distinct").toBool()) {
  for (const IValue& argument : arguments_) collect_leaves(argument, leaves_);
  for (const IValue& place : items_of(field(record, "operands")))
    operands_.push_back(place.toInt());
  for (const IValue& layout : items_of(field(record, "layouts")))
    layouts_.push_back(layout.toIntVector());
  require_below(operands_, leaves_.size());
  require_intact(layouts_.size() <= operands_.size());
}

bool Pattern::match(std::span<const IValue> arguments, CallValues& operands,
                    const std::vector<std::string>* names, std::string* cause) const {
  require_intact(arguments.size() == arguments_.size());
  Leaves leaves;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (fits(arguments_[i], arguments[i], leaves)) continue;
    if (cause) {
      *cause = c10::str("`", names->at(i), "` was ", describe_argument(arguments_[i]),
                        ", and now is ", describe_argument(arguments[i]));
    }
    return false;
  }
  if (const char* fault = relation_fault(leaves)) {
    if (cause) *cause = fault;
    return false;
  }
  for (const int64_t place : operands_) operands.push_back(*leaves[place]);
  return true;
}

bool Pattern::fits(const IValue& example, const IValue& given, Leaves& leaves) const {
  if (example.isTensor()) {
    leaves.push_back(&given);
    return given.isTensor() && same_kind(example.toTensor(), given.toTensor());
  }
  if (const auto wanted = parts_of(example)) {
    const auto parts = parts_of(given);
    return parts && given.isGenericDict() == example.isGenericDict() &&
           given.isList() == example.isList() &&
           std::ranges::equal(*wanted, *parts,
                              [&](auto* a, auto* b) { return fits(*a, *b, leaves); });
  }
  const bool is_operand = std::ranges::count(operands_, std::ssize(leaves)) > 0;
  leaves.push_back(&given);
  return is_operand ? given.isInt() : same_constant(example, given);
}

const char* Pattern::relation_fault(const Leaves& leaves) const {
  for (size_t i = 0; distinct_ && i < leaves.size(); ++i) {
    for (size_t j = 0; leaves[i]->isTensor() && j < i; ++j) {
      const bool were_one = leaves_[i].is(leaves_[j]);
      if (leaves[i]->is(*leaves[j]) == were_one) continue;
      return were_one ? "two arguments were one tensor, and now are not"
                      : "two arguments were different tensors, and now are the same one";
    }
  }
  for (size_t i = 0; i < layouts_.size(); ++i) {
    if (!has_layout(leaves[operands_[i]]->toTensor(), layouts_[i]))
      return "the model reads strides, and the inputs' shapes or strides differ";
  }
  return nullptr;
}

std::vector<c10::Device> Pattern::devices() const {
  std::vector<c10::Device> found;
  for (const IValue& leaf : leaves_) {
    if (leaf.isTensor()) found.push_back(leaf.toTensor().device());
  }
  return found;
}

std::string describe_argument(const IValue& value) {
  std::ostringstream text;
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    text << "a " << (tensor.is_nested() ? "nested " : "") << tensor.scalar_type() << " tensor";
    if (tensor.layout() != at::kStrided) text << " with the layout " << tensor.layout();
    if (!tensor.is_nested()) text << " of shape " << tensor.sizes();
    text << " on " << tensor.device();
  } else if (const auto parts = parts_of(value)) {
    const bool is_dict = value.isGenericDict();
    const char* brackets = is_dict ? "{}" : value.isList() ? "[]" : "()";
    text << brackets[0];
    for (size_t i = 0; i < parts->size(); ++i)
      text << (i == 0 ? "" : is_dict && i % 2 ? ": " : ", ") << describe_argument(*(*parts)[i]);
    text << brackets[1];
  } else if (value.isString()) {
    text << '\'' << value.toStringRef() << '\'';
  } else {
    text << value;
  }
  return text.str();
}

}  // namespace glow::fusion
