#include "backends/cuda/codegen/source.h"

#include <array>

#include "backends/cuda/codegen/prelude.h"

namespace glow::cuda {
namespace {

// A kernel's arguments have 4,096 bytes, and each takes 8.
constexpr size_t kMostArguments = 512;

// What an argument holds for a number: the bits of the value in its own type, in the low bytes.
int64_t bits_of(int64_t literal, std::optional<DType> dtype) {
  if (dtype != DType::F32) return literal;
  return std::bit_cast<uint32_t>(static_cast<float>(Literal{literal}.as_double()));
}

std::string spelling(int64_t bits, std::optional<DType> dtype) {
  if (!dtype) return text("(I)", bits);
  if (dtype == DType::F32) return text("__uint_as_float(", bits, "u)");
  const std::string integer = text("(i64)", static_cast<uint64_t>(bits), "ull");
  return dtype == DType::F64 ? text("__longlong_as_double(", integer, ')')
                             : text('(', type_name(*dtype), ')', integer);
}

}  // namespace

std::string_view type_name(DType dtype) {
  constexpr std::array kNames{"u8",  "u8",  "i8",  "i16",   "i32",
                              "i64", "u16", "u16", "float", "double"};
  return kNames[static_cast<size_t>(dtype)];
}

std::string Source::pointer(int32_t slot, Pointer use) {
  Pointer& known = pointers_.try_emplace(slot, use).first->second;
  ensure(known.dtype == use.dtype, "slot ", slot, " is used with two types");
  known.written |= use.written;
  known.in_vectors |= use.in_vectors;
  return text('p', slot);
}

std::string Source::size(int64_t value) {
  reach(std::abs(value));
  return add({value});
}

std::string Source::argument(int64_t value) {
  reach(std::abs(value));
  return add({value, std::nullopt, true});
}

std::string Source::constant(Literal value, DType dtype) {
  return add({bits_of(value.bits, dtype), dtype});
}

std::string Source::add(Number number) {
  numbers_.push_back(number);
  return text('n', numbers_.size() - 1);
}

Source::Finished Source::finish(NumberHistory* history) const {
  decline_unless(blocks <= INT32_MAX, "a kernel needs more blocks than a grid has");
  decline_unless(pointers_.size() < kMostArguments, "a kernel reads too many tensors");
  // No pointer is `restrict`. Loads would then take the path for memory that never changes while
  // the kernel lives, and a kernel that was launched early is alive while its operands are written.
  std::string parameters;
  for (const auto& [slot, use] : pointers_)
    parameters += text(use.written ? ", " : ", const ", type_name(use.dtype), "* p", slot);
  const std::string code = code_.str();
  std::vector<int64_t> values;
  std::vector<bool> varies;
  for (const Number& number : numbers_) {
    values.push_back(number.bits);
    varies.push_back(!number.dtype);
  }
  if (history != nullptr) varies = history->varying(parameters + code, values, varies);

  Finished result;
  std::string constants;
  for (size_t i = 0; i < numbers_.size(); ++i) {
    const auto& [bits, dtype, is_argument] = numbers_[i];
    const std::string name = text(dtype ? type_name(*dtype) : "I", " n", i);
    if (is_argument || (varies[i] && pointers_.size() + result.numbers.size() < kMostArguments)) {
      parameters += ", " + name;
      result.numbers.push_back(bits);
    } else {
      constants += text("const ", name, " = ", spelling(bits, dtype), ";\n");
    }
  }
  const bool wide = wide_ || blocks * threads > INT32_MAX;
  result.definition =
      text(wide ? "typedef i64 I;\ntypedef u64 U;\n" : "typedef i32 I;\ntypedef u32 U;\n",
           "extern \"C\" __global__ void __launch_bounds__(", threads, ") ", kKernelName, '(',
           parameters.substr(2), ") {\nwait_for_earlier_kernels();\n", constants, code, "}\n");
  return result;
}

}  // namespace glow::cuda
