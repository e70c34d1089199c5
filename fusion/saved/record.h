// A saved file's tables. Their fields go by name, so that a later version can add or drop some.
#pragma once

#include <ATen/core/Dict.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>

namespace glow::fusion {

using Record = c10::impl::GenericDict;

inline Record new_record() { return Record(c10::StringType::get(), c10::AnyType::get()); }

inline c10::IValue field(const Record& record, const char* name) {
  const auto found = record.find(name);
  TORCH_CHECK(found != record.end(), "This lowered module's file is damaged: it has no ", name);
  return found->value();
}

// Lists whose items differ in type are kept as tuples.
inline c10::IValue tuple_of(std::vector<c10::IValue> items) {
  return c10::ivalue::Tuple::create(std::move(items));
}

inline std::vector<c10::IValue> items_of(const c10::IValue& tuple) {
  return tuple.toTupleRef().elements().vec();
}

}  // namespace glow::fusion
