// A saved file's tables. Their fields go by name, so that a later version can add or drop some.
#pragma once

#include <ATen/core/Dict.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>

namespace glow::fusion {

using Record = c10::impl::GenericDict;

inline Record new_record() { return Record(c10::StringType::get(), c10::AnyType::get()); }

inline void require_intact(bool is_intact) {
  TORCH_CHECK(is_intact, "This lowered module's file is damaged");
}

inline c10::IValue field(const Record& record, const char* name) {
  const auto found = record.find(name);
  require_intact(found != record.end());
  return found->value();
}

// Lists whose items differ in type are kept as tuples.
inline c10::IValue tuple_of(std::vector<c10::IValue> items) {
  return c10::ivalue::Tuple::create(std::move(items));
}

inline std::vector<c10::IValue> items_of(const c10::IValue& tuple) {
  return tuple.toTupleRef().elements().vec();
}

// Places in a list that has `count` items.
inline void require_below(const std::vector<int64_t>& places, size_t count) {
  for (const int64_t place : places) require_intact(static_cast<size_t>(place) < count);
}

}  // namespace glow::fusion
