#include "torch_glow/aten/site.h"

#include <algorithm>

#include "torch_glow/aten/known.h"
#include "torch_glow/aten/promotion.h"
#include "torch_glow/ir/error.h"

namespace glow::aten {
namespace {

template <typename T>
const T& held_as(const Argument& argument, std::string_view name) {
  const T* held = std::get_if<T>(&argument.held);
  decline_unless(held != nullptr, "the argument ", name, " is of an unsupported type");
  return *held;
}

int64_t as_integer(Scalar value, std::string_view name) {
  decline_unless(!std::holds_alternative<double>(value), "the argument ", name, " is no integer");
  return Literal::of(value, DType::I64).bits;
}

}  // namespace

Site::Name Site::op() const {
  Name name = call_.op.substr(call_.op.rfind(':') + 1);
  if (name.ends_with('_') && !name.ends_with("__")) name.remove_suffix(1);
  return name;
}

int64_t Site::spatial_rank() const {
  const size_t digit = op().find_first_of("123");
  ensure(digit != Name::npos, op(), " does not name its number of axes");
  return op()[digit] - '0';
}

const Argument* Site::find(Name name) const {
  const auto place = std::ranges::find(call_.names, name);
  if (place == call_.names.end()) return nullptr;
  const Argument& argument = call_.arguments.at(place - call_.names.begin());
  return std::holds_alternative<None>(argument.held) ? nullptr : &argument;
}

const Argument& Site::get(Name name) const {
  const Argument* argument = find(name);
  decline_unless(argument != nullptr, "the argument ", name, " is missing");
  return *argument;
}

std::span<const Argument> Site::list(Name name) const {
  const Argument* argument = find(name);
  if (!argument) return {};
  const auto* items = std::get_if<std::vector<Argument>>(&argument->held);
  return items ? std::span(*items) : std::span(argument, 1);
}

Scalar Site::number(const Argument& argument, Name name) const {
  if (const auto* flag = std::get_if<bool>(&argument.held)) return *flag;
  if (const auto* integer = std::get_if<int64_t>(&argument.held)) return *integer;
  if (const auto* real = std::get_if<double>(&argument.held)) return *real;
  const Ref tensor{&table_, held_as<Tensor>(argument, name)};
  const std::optional<Scalar> known = known_element(tensor.value());
  decline_unless(known.has_value(), "the argument ", name, " depends on a tensor's data");
  return *known;
}

bool Site::is_tensor(Name name) const {
  return has(name) && std::holds_alternative<Tensor>(get(name).held);
}

Ref Site::tensor(Name name) const {
  const Argument& argument = get(name);
  if (const auto* tensor = std::get_if<Tensor>(&argument.held)) return {&table_, *tensor};
  const Scalar value = number(argument, name);
  return table_.known(value, dtype_of(value), true);
}

std::optional<Ref> Site::optional_tensor(Name name) const {
  return has(name) ? std::optional(tensor(name)) : std::nullopt;
}

std::vector<Ref> Site::tensors(Name name) const {
  std::vector<Ref> tensors;
  for (const Argument& item : list(name)) tensors.push_back({&table_, held_as<Tensor>(item, name)});
  decline_unless(!tensors.empty(), "the list ", name, " is empty");
  return tensors;
}

std::vector<std::optional<Ref>> Site::optional_tensors(Name name) const {
  std::vector<std::optional<Ref>> tensors;
  for (const Argument& item : list(name)) {
    tensors.emplace_back();
    if (!std::holds_alternative<None>(item.held)) {
      tensors.back() = Ref{&table_, held_as<Tensor>(item, name)};
    }
  }
  return tensors;
}

std::vector<Ref> Site::other_tensors() const {
  std::vector<Ref> tensors;
  for (Name name : std::span(call_.names).subspan(1)) {
    for (const Argument& item : list(name)) {
      if (const auto* tensor = std::get_if<Tensor>(&item.held))
        tensors.push_back({&table_, *tensor});
    }
  }
  return tensors;
}

std::vector<Site> Site::records(Name name) const {
  std::vector<Site> records;
  for (const Argument& item : list(name)) records.push_back(at(*held_as<Record>(item, name)));
  return records;
}

Scalar Site::scalar(Name name, std::optional<Scalar> otherwise) const {
  return otherwise && !has(name) ? *otherwise : number(get(name), name);
}

Value Site::filler(Name name, DType dtype) const {
  const Ref source = tensor(name);
  decline_unless(source.rank() == 0, "the argument ", name, " is not 0-dim");
  if (const std::optional<Scalar> known = known_element(source.value())) {
    return builder().fill(checked(*known, dtype), dtype);
  }
  if (promote(source.dtype(), dtype) != dtype && dtype != DType::Bool) {
    const Value wide = source.to(DType::F64), size = apply(ScalarOp::Abs, wide);
    const Value fits =
        le(size, greatest(dtype)) & (is_signed(dtype) ? eq(size, size) : ge(wide, 0));
    require(is_float(dtype) ? fits | ne(size - size, 0) : fits, "the value is out of range");
  }
  return source.to(dtype);
}

int64_t Site::integer(Name name, std::optional<int64_t> otherwise) const {
  return as_integer(scalar(name, otherwise), name);
}

double Site::real(Name name, std::optional<double> otherwise) const {
  return as_double(scalar(name, otherwise));
}

bool Site::flag(Name name, bool otherwise) const { return as_double(scalar(name, otherwise)) != 0; }

std::string Site::string(Name name, Name otherwise) const {
  return has(name) ? held_as<std::string>(get(name), name) : std::string(otherwise);
}

std::vector<int64_t> Site::integers(Name name) const {
  std::vector<int64_t> values;
  for (const Argument& item : list(name)) values.push_back(as_integer(number(item, name), name));
  return values;
}

std::vector<double> Site::reals(Name name) const {
  std::vector<double> values;
  for (const Argument& item : list(name)) values.push_back(as_double(number(item, name)));
  return values;
}

Shape Site::per_axis(Name name, int64_t count, std::optional<int64_t> otherwise) const {
  Shape values = otherwise && !has(name) ? Shape{*otherwise} : integers(name);
  if (values.size() == 1) values.assign(count, int64_t{values[0]});
  decline_unless(std::ssize(values) == count, "expected ", count, " values for ", name,
                 ", but got ", Listed{values});
  return values;
}

DType Site::dtype(DType otherwise) const {
  return has("dtype") ? dtype_from_code(integer("dtype")) : otherwise;
}

MemoryFormat Site::memory_format(MemoryFormat otherwise) const {
  const int64_t code = integer("memory_format", static_cast<int64_t>(otherwise));
  decline_unless(code >= 0 && code <= 3, "there is no memory format ", code);
  return static_cast<MemoryFormat>(code);
}

void Site::expect_local() const {
  decline_unless(integer("layout", 0) == 0, "only strided tensors are supported");
  decline_unless(!flag("pin_memory"), "pinned memory is not supported");
  if (!has("device")) return;
  const Device &device = held_as<Device>(get("device"), "device"), &home = environment_.device;
  decline_unless(device.type == home.type && (device.index < 0 || device.index == home.index),
                 "the result is on another device, ", device.type);
}

DType Site::result_type(const std::vector<Ref>& operands) const {
  return aten::result_type(operands, environment_.default_dtype);
}

Ref Site::fresh(Value value, DType dtype, Strides strides) const {
  return table_.fresh(cast(value, dtype), std::move(strides));
}

Ref Site::fresh(Value value, DType dtype, MemoryFormat format) const {
  return fresh(value, dtype, strides_in(format, value.shape()));
}

Ref Site::fresh_like(Value value, Ref model) const {
  return fresh(broadcast(cast(value, model.dtype()), model.shape()), model.dtype(),
               preserved_strides(model.geometry()));
}

Ref Site::elementwise(Value value, DType dtype, const std::vector<Ref>& operands,
                      std::optional<DType> common) const {
  Shape shape;
  std::vector<Geometry> geometries;
  for (Ref x : operands) {
    shape = broadcast_shapes(shape, x.shape());
    geometries.push_back(x.geometry());
    if (common && x.dtype() != *common) geometries.back().strides = preserved_strides(x.geometry());
  }
  return fresh(broadcast(cast(value, dtype), shape), dtype, elementwise_strides(shape, geometries));
}

int64_t wrap_axis(int64_t axis, int64_t rank) {
  const int64_t count = std::max<int64_t>(rank, 1);
  decline_unless(axis >= -count && axis < count, "the axis ", axis, " is out of range for rank ",
                 rank);
  return axis < 0 ? axis + count : axis;
}

Axes wrap_axes(Axes axes, int64_t rank) {
  for (int64_t& axis : axes) axis = wrap_axis(axis, rank);
  for (int64_t axis : axes) {
    decline_unless(std::ranges::count(axes, axis) == 1, "the axis ", axis, " is named twice");
  }
  return axes;
}

}  // namespace glow::aten
