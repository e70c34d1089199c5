#include "backends/cuda/codegen/source.h"

#include <algorithm>
#include <array>

#include "backends/cuda/codegen/prelude.h"

namespace glow::cuda {
namespace {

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

Part Source::finish(NumberHistory* history, const std::vector<bool>& given) const {
  decline_unless(pointers_.size() < kMostArguments / 2, "a kernel reads too many tensors");
  Part part{*this};
  // Loads through a `restrict` pointer take the path for memory that never changes while the kernel
  // lives, and a kernel that was launched early is alive while other steps write.
  std::string parameters;
  for (const auto& [slot, use] : pointers_) {
    const bool is_given = slot < std::ssize(given) && given[slot];
    part.pointer_types.push_back(
        text(use.written ? "" : "const ", type_name(use.dtype), is_given ? "* __restrict__" : "*"));
    parameters += text(", ", part.pointer_types.back(), " p", slot);
  }
  const std::string code = code_.str();
  std::vector<int64_t> values;
  std::vector<bool> varies;
  for (const Number& number : numbers_) {
    values.push_back(number.bits);
    varies.push_back(!number.dtype);
  }
  if (history != nullptr) varies = history->varying(parameters + code, values, varies);

  const char* width = wide_ || blocks * threads > INT32_MAX ? "64" : "32";
  std::string constants;
  for (size_t i = 0; i < numbers_.size(); ++i) {
    const auto& [bits, dtype, is_argument] = numbers_[i];
    const std::string type = dtype ? text(type_name(*dtype)) : text('i', width);
    if (is_argument || (varies[i] && part.numbers.size() < kMostArguments / 2)) {
      parameters += text(", ", type, " n", i);
      part.number_types.push_back(type);
      part.numbers.push_back(bits);
    } else {
      constants += text("const ", type, " n", i, " = ", spelling(bits, dtype), ";\n");
    }
  }
  part.definition =
      text("(const u32 block", parameters, ") {\ntypedef i", width, " I;\ntypedef u", width,
           " U;\n", constants, waits_itself ? "" : "wait_for_earlier_kernels();\n", code, "}\n");
  return part;
}

KernelText kernel_of(std::span<const std::shared_ptr<const Part>> parts, int multiprocessors) {
  KernelText kernel{{.blocks = 0, .cluster = parts[0]->cluster}};
  for (const auto& part : parts) {
    kernel.threads = std::max(kernel.threads, part->threads);
    kernel.dynamic_bytes = std::max(kernel.dynamic_bytes, part->dynamic_bytes);
  }
  std::map<std::string_view, size_t> functions;
  std::string pointers, numbers, calls, start = "0";
  size_t pointer_count = 0;
  const auto add_number = [&](const std::string& type, int64_t value) {
    std::string name = text('n', kernel.numbers.size());
    numbers += text(", ", type, ' ', name);
    kernel.numbers.push_back(value);
    return name;
  };
  for (const auto& held : parts) {
    const Part& part = *held;
    const auto [function, fresh] = functions.try_emplace(part.definition, functions.size());
    if (fresh) kernel.definition += text("D void part", function->second, part.definition);
    std::string call =
        part.threads < kernel.threads ? text("if (threadIdx.x < ", part.threads, ") ") : "";
    call += text("part", function->second, "(blockIdx.x - ", start);
    for (const std::string& type : part.pointer_types) {
      pointers += text(", ", type, " p", pointer_count);
      call += text(", p", pointer_count++);
    }
    for (size_t i = 0; i < part.numbers.size(); ++i)
      call += ", " + add_number(part.number_types[i], part.numbers[i]);
    kernel.blocks += part.blocks;
    if (&held == &parts.back()) {
      calls += call + ");\n";
    } else {
      start = add_number("u32", kernel.blocks);
      calls += text("if (blockIdx.x < ", start, ") { ", call, "); return; }\n");
    }
  }
  decline_unless(kernel.blocks <= INT32_MAX, "a kernel needs more blocks than a grid has");
  const bool is_small = kernel.blocks * kernel.threads <= kResidentThreads * multiprocessors;
  // Unless it is told how many registers it may spend, the compiler saves them by making each load
  // wait for the one before. A 7x7 window then took 20 us on an H100.
  std::string bounds = text(kernel.threads);
  if (is_small && kernel.dynamic_bytes == 0)
    bounds += text(", ", std::max<int64_t>(1, kResidentThreads / 2 / kernel.threads));
  kernel.definition +=
      text("extern \"C\" __global__ void __launch_bounds__(", bounds, ") ",
           kernel.cluster > 1 ? text("__cluster_dims__(", kernel.cluster, ", 1, 1) ") : "",
           kKernelName, '(', pointers.substr(2), numbers, ") {\n", calls, "}\n");
  kernel.prefers_shared = is_small || kernel.dynamic_bytes > 0;
  return kernel;
}

}  // namespace glow::cuda
