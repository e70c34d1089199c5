#include "tools/run/arguments.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>

#include "torch_glow/runtime/typed_text.h"

namespace glow::run {
namespace {

c10::ArrayRef<c10::Argument> parameters_of(const torch::jit::Method& method) {
  return c10::ArrayRef(method.function().getSchema().arguments()).slice(1);
}

template <typename... Parts>
[[noreturn]] void reject_call(const torch::jit::Method& method, const Parts&... parts) {
  reject(parts..., ". The method is ", method.name(), '(', c10::Join(", ", parameters_of(method)),
         ')');
}

// Those without a name are positional.
Arguments bound(const torch::jit::Method& method, const NamedValues& given) {
  const c10::ArrayRef<c10::Argument> parameters = parameters_of(method);
  std::vector<std::optional<IValue>> values(parameters.size());
  size_t position = 0;
  for (const auto& [name, value] : given) {
    const size_t index = name.empty() ? position++
                                      : std::ranges::find(parameters, name, &c10::Argument::name) -
                                            parameters.begin();
    if (index >= parameters.size()) {
      reject_call(method, name.empty() ? "There are too many inputs"
                                       : "No parameter is named '" + name + "'");
    }
    if (values[index]) reject_call(method, "There are two inputs for ", parameters[index].name());
    values[index] = value;
  }
  Arguments arguments;
  for (const c10::Argument& parameter : parameters) {
    std::optional<IValue> value = values[arguments.size()];
    if (!value) value = parameter.default_value();
    if (!value) {
      reject_call(method, "Neither --inputs nor --shape gives an input for ", parameter.name());
    }
    value = conformed(*value, parameter.type());
    if (!value->type()->isSubtypeOf(*parameter.type())) {
      reject_call(method, "The input for ", parameter.name(), " is of type ",
                  value->type()->annotation_str());
    }
    arguments.emplace_back(parameter.name(), std::move(*value));
  }
  return arguments;
}

NamedValues unpacked(const IValue& saved) {
  NamedValues given;
  if (saved.isGenericDict()) {
    for (const auto& entry : saved.toGenericDict()) {
      given.emplace_back(entry.key().isString() ? entry.key().toStringRef() : text(entry.key()),
                         entry.value());
    }
  } else if (saved.isList() || saved.isTuple()) {
    for (const IValue& item : items_of(saved)) given.emplace_back("", item);
  } else {
    given.emplace_back("", saved);
  }
  return given;
}

c10::ScalarType dtype_named(const std::string& name) {
  const auto& dtypes = c10::getStringToDtypeMap();
  const auto found = dtypes.find(name);
  if (found == dtypes.end() || c10::isQIntType(found->second)) {
    reject("There is no dtype '", name,
           "' for random inputs. Some are float32, float16, bfloat16, int64, int32, uint8, bool");
  }
  return found->second;
}

at::Tensor random_tensor(const InputSpec& spec) {
  const c10::ScalarType dtype = dtype_named(spec.dtype);
  try {
    at::Tensor tensor = at::empty(spec.sizes, dtype);
    if (!c10::isIntegralType(dtype, /*includeBool=*/true)) {
      return spec.range ? tensor.uniform_(spec.range->low, spec.range->high) : tensor.normal_();
    }
    // Any table has these two rows, and any mask these two values.
    const auto [low, high] = spec.range.value_or(InputSpec::Range{0, 1});
    for (const double end : {low, high}) {
      if (std::trunc(end) != end || std::abs(end) > 0x1p53) {
        reject("A range of ", spec.dtype, " cannot end at ", end);
      }
    }
    return tensor.random_(static_cast<int64_t>(low), static_cast<int64_t>(high) + 1);
  } catch (const c10::Error& error) {
    reject("Cannot make a random ", spec.dtype, " tensor of shape ", c10::IntArrayRef(spec.sizes),
           ": ", error.what_without_backtrace());
  }
}

}  // namespace

Arguments arguments_from(const torch::jit::Method& method, const IValue& saved) {
  try {
    return bound(method, unpacked(saved));
  } catch (const std::invalid_argument& first) {
    try {
      return bound(method, {{"", saved}});
    } catch (const std::invalid_argument&) {
      throw first;
    }
  }
}

Arguments random_arguments(const torch::jit::Method& method, const std::vector<InputSpec>& specs,
                           c10::Device device) {
  NamedValues given;
  for (const InputSpec& spec : specs) given.emplace_back(spec.name, random_tensor(spec).to(device));
  return bound(method, given);
}

torch::jit::Stack copies_of(const Arguments& arguments) {
  torch::jit::Stack stack;
  IValue::HashIdentityIValueMap copied;
  for (const auto& [name, value] : arguments) stack.push_back(value.deepcopy(copied));
  return stack;
}

}  // namespace glow::run
