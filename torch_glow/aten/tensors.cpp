#include "torch_glow/aten/tensors.h"

#include <algorithm>
#include <map>

#include "torch_glow/aten/known.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/movement.h"
#include "torch_glow/ir/pieces.h"

namespace glow::aten {
namespace {

// A view that takes evenly spaced elements along each axis of its source, in any order of the axes.
struct Box {
  op::Reindex restore;  // Gives the view its source's axes back.
  Shape start, step;
};

std::optional<Box> box_of(const op::Reindex& view) {
  const Shape ones(view.start.size(), 1);
  Box box{{ones, Shape(view.shape.size()), {}}, view.start, ones};
  Shape uses(view.shape.size());
  for (const auto& [axis, source, step] : view.terms) {
    if (view.shape[axis] == 1) continue;
    if (step < 1 || box.restore.shape[source] != 1 || uses[axis]++ > 0) return std::nullopt;
    box.restore.shape[source] = view.shape[axis];
    box.restore.terms.push_back({source, axis, 1});
    box.step[source] = step;
  }
  return numel(box.restore.shape) == numel(view.shape) ? std::optional(box) : std::nullopt;
}

// A write is a patch if it changes a small share of a tensor with at least so many elements.
constexpr int64_t kLeastPatched = 4096, kPatchesPerTensor = 4;

// A slice of what writes have pieced together is made from the pieces, so that the whole need not
// be stored for it.
Value slice_of_pieces(Value whole, int64_t axis, int64_t first, int64_t count) {
  if (!whole.node().is<op::Concat>() || count == whole.extent(axis))
    return slice(whole, axis, first, count);
  const int64_t joined = whole.node().as<op::Concat>()->axis;
  std::vector<Value> pieces;
  for (size_t i = 0; i < whole.node().operands.size(); ++i) {
    const Value piece = whole.operand(i);
    const int64_t begin = std::max<int64_t>(first, 0),
                  end = std::min(first + count, piece.extent(axis));
    if (begin < end) pieces.push_back(slice_of_pieces(piece, axis, begin, end - begin));
    if (joined == axis) first -= piece.extent(axis);
  }
  return concat(pieces, joined);
}

Value written_view(Op step, Value whole) {
  auto* view = std::get_if<op::Reindex>(&step);
  return view != nullptr ? view_of_pieces(std::move(*view), whole)
                         : whole.builder->add(std::move(step), {whole});
}

// `whole` with the box replaced by `part`, which differs from it in shape only along `axes`.
Value replace_box(Value whole, Value part, const Box& box, std::span<const int64_t> axes) {
  if (whole.shape() == part.shape()) return part;
  const int64_t axis = axes.front();
  const int64_t first = box.start[axis], step = box.step[axis], count = part.extent(axis);
  const int64_t span = std::min(count * step, whole.extent(axis) - first), end = first + span;
  const Value region = slice_of_pieces(whole, axis, first, span);
  Value middle = replace_box(slice(region, axis, 0, count, step), part, box, axes.subspan(1));
  if (step > 1) {
    const Value leads = repeated(eq(whole.builder->iota(step), 0), 0, count, false);
    middle = where(along(slice(leads, 0, 0, span), axis, whole.rank()),
                   slice(repeated(middle, axis, step, true), axis, 0, span), region);
  }
  std::vector<Value> pieces;
  const auto append = [&](Value piece) {
    const auto* joined = piece.node().as<op::Concat>();
    if (joined == nullptr || joined->axis != axis) return pieces.push_back(piece);
    for (NodeId id : piece.node().operands) pieces.push_back({piece.builder, id});
  };
  if (first > 0) append(slice_of_pieces(whole, axis, 0, first));
  append(middle);
  if (end < whole.extent(axis)) append(slice_of_pieces(whole, axis, end, whole.extent(axis) - end));
  return concat(pieces, axis);
}

// Size arithmetic collapses as it goes, so that it stays known however long it is.
Value folded(Value x) {
  if (x.node().is<op::Fill>()) return x;
  const std::optional<Scalar> known = known_element(x);
  return known ? x.builder->fill(*known, x.dtype(), x.shape()) : x;
}

}  // namespace

DType Ref::dtype() const { return table->storage(handle).value.dtype(); }
const Geometry& Ref::geometry() const { return table->entry(handle).geometry; }
bool Ref::wrapped() const { return table->entry(handle).wrapped; }
Value Ref::value() const { return table->read(handle); }
void Ref::write(Value value) const { table->write(handle, value); }

const std::optional<Quantization>& Ref::quantization() const {
  return table->storage(handle).quantization;
}

void Ref::set_quantization(const Quantization& parameters) const {
  table->storage(handle).quantization = parameters;
}

int64_t Ref::extent(int64_t axis) const {
  decline_unless(axis >= -rank() && axis < rank(), "the shape ", Listed{shape()}, " has no axis ",
                 axis);
  return shape()[axis < 0 ? axis + rank() : axis];
}

Value Ref::to(DType dtype) const {
  const Value x = value();
  const auto* fill = x.node().as<op::Fill>();
  if (!fill || dtype == x.dtype() || (is_float(x.dtype()) && is_integer(dtype))) {
    return cast(x, dtype);
  }
  return x.builder->fill(scalar_of(fill->value, x.dtype()), dtype, shape());
}

Value Ref::computed(DType dtype) const { return cast(to(dtype), compute_type(dtype)); }

Ref Ref::view(const op::Reindex& reindex) const {
  Strides result(reindex.shape.size());
  for (const auto& term : reindex.terms) result[term.axis] += term.step * strides()[term.source];
  return view(reindex, result);
}

Ref Ref::view(const op::Reindex& reindex, Strides strides) const {
  Geometry result{reindex.shape, std::move(strides), geometry().offset};
  for (int64_t axis = 0; axis < rank(); ++axis) {
    result.offset += reindex.start[axis] * geometry().strides[axis];
  }
  return table->add_view(handle, reindex, std::move(result));
}

Ref Ref::view(Shape shape, Strides strides) const {
  op::Reshape step{shape};
  return table->add_view(handle, std::move(step),
                         {std::move(shape), std::move(strides), geometry().offset});
}

bool Ref::shares_storage(Ref other) const {
  return table->entry(handle).storage == table->entry(other.handle).storage;
}

bool Ref::knows_offset() const { return table->storage(handle).knows_offset; }
void Ref::forget_offset() const { table->storage(handle).knows_offset = false; }

Ref TensorTable::input(int64_t index, TensorType type, Strides strides, Binding binding) {
  const Value value = builder_.input(index, std::move(type), strides, binding);
  const Ref tensor = fresh(value, std::move(strides));
  storage(tensor.handle).input = index;
  tensor.forget_offset();
  return tensor;
}

Ref TensorTable::known(Scalar value, DType dtype, bool wrapped) {
  const Ref tensor = fresh(builder_.fill(value, dtype), {});
  storage(tensor.handle).read_only = true;
  entry(tensor.handle).wrapped = wrapped;
  return tensor;
}

Ref TensorTable::fresh(Value value, Strides strides) {
  ensure(std::ssize(strides) == value.rank(), value.node().type, " got the strides ",
         Listed{strides});
  value = folded(value);
  const Tensor tensor{static_cast<int32_t>(entries_.size())};
  entries_.push_back(
      {.storage = storages_.size(), .geometry = {value.shape(), std::move(strides)}});
  storages_.push_back({tensor, value});
  return {this, tensor};
}

TensorTable::Entry& TensorTable::entry(Tensor tensor) {
  decline_unless(tensor != Tensor{}, "an auxiliary result that is not computed is used");
  return entries_.at(tensor.id);
}

Ref TensorTable::add_view(Tensor parent, Op step, Geometry geometry) {
  const Value value = storage(parent).version > 0 ? written_view(step, read(parent))
                                                  : builder_.add(step, {read(parent)});
  entries_.push_back({entry(parent).storage, std::move(geometry), false, parent, std::move(step),
                      value, storage(parent).version});
  return {this, {static_cast<int32_t>(entries_.size() - 1)}};
}

Value TensorTable::read(Tensor tensor) {
  Entry& view = entry(tensor);
  const Storage& held = storage(tensor);
  if (!view.parent) return held.value;
  if (view.version != held.version) {
    view.value = written_view(view.step, read(*view.parent));
    view.version = held.version;
  }
  return view.value;
}

// The storage's value after the write, if the tensor is reached by reshapes and boxes alone.
std::optional<Value> TensorTable::splice(Tensor tensor, Value value) {
  const Entry& view = entry(tensor);
  if (!view.parent) return value;
  Tensor parent = *view.parent;
  const auto* reindex = std::get_if<op::Reindex>(&view.step);
  if (!reindex) return splice(parent, reshape(value, entry(parent).geometry.shape));
  std::optional<Box> box = box_of(*reindex);
  if (!box) return std::nullopt;
  // A chain of views is one box, since a view between two Concats has the inner one stored.
  for (op::Reindex chain = *reindex; entry(parent).parent; parent = *entry(parent).parent) {
    const auto* inner = std::get_if<op::Reindex>(&entry(parent).step);
    if (inner == nullptr) break;
    chain = compose(chain, *inner);
    std::optional<Box> both = box_of(chain);
    if (!both || numel(both->step) > 1) break;
    box = std::move(both);
  }
  // In the order of memory, the pieces have the fewest gaps.
  const Axes axes = order_of(entry(parent).geometry.strides);
  return splice(parent, replace_box(read(parent), builder_.add(box->restore, {value}), *box, axes));
}

// The tensor's chain of views, applied to another base.
Value TensorTable::replay(Tensor tensor, Value base) {
  const Entry& view = entry(tensor);
  return view.parent ? builder_.add(view.step, {replay(*view.parent, base)}) : base;
}

void TensorTable::write(Tensor tensor, Value value) {
  Storage& held = storage(tensor);
  const Geometry &target = entry(tensor).geometry, &base = entry(held.base).geometry;
  ensure(value.node().type == TensorType{held.value.dtype(), target.shape}, "a write of ",
         value.node().type, " to the shape ", Listed{target.shape});
  decline_unless(!held.read_only, "it writes to a constant");
  decline_unless(!may_overlap_itself(target) && !may_overlap_itself(base),
                 "it writes to a tensor whose elements share memory");
  if (numel(target.shape) == 0) return;
  // A patch is stored first, so that it no longer depends on the elements that it may replace.
  Value source = value;
  while (source.node().is_view()) source = source.operand(0);
  const auto* given = source.node().as<op::Input>();
  const bool is_apart = source.node().is<op::Fill, op::Scatter>() ||
                        (given && held.input && given->index != held.input);
  if (numel(base.shape) >= std::max(kLeastPatched, kPatchesPerTensor * numel(target.shape)) &&
      held.value.node().is<op::Input, op::Concat>() && !is_apart) {
    value = builder_.add(op::Layout{order_of(target.strides)}, {value});
  }
  std::optional<Value> whole = splice(tensor, value);
  if (!whole) {
    const int64_t count = numel(base.shape);
    // They are stored on their own, or else the places of all the elements would be.
    const Value places = builder_.add(op::Layout{all_axes(value.rank())},
                                      {replay(tensor, reshape(builder_.iota(count), base.shape))});
    whole = reshape(
        builder_.add(op::Scatter{{op::kIndexed}}, {reshape(held.value, {count}), value, places}),
        base.shape);
  }
  held.value = folded(*whole);
  ++held.version;
}

Lowered TensorTable::finish(std::span<const Tensor> results) {
  Lowered lowered;
  std::map<const Storage*, int64_t> outputs;
  const auto output_of = [&](const Storage& held) {
    const auto [place, added] = outputs.emplace(&held, std::ssize(outputs));
    if (added) builder_.output(held.value, preserved_strides(entry(held.base).geometry));
    return place->second;
  };
  const auto result_of = [&](Tensor tensor) {
    const Storage& held = storage(tensor);
    const Geometry& base = entry(held.base).geometry;
    decline_unless(held.input || numel(base.shape) == 0 || is_dense(base),
                   "a new tensor with gaps between its elements leaves the group");
    Result result = held.input ? Result{Result::Storage::Input, *held.input}
                               : Result{Result::Storage::Output, output_of(held)};
    if (tensor != held.base) result.view = entry(tensor).geometry;
    return result;
  };
  for (Tensor tensor : results) lowered.results.push_back(result_of(tensor));
  for (const Storage& held : storages_) {
    if (held.input && held.version > 0)
      lowered.write_backs.push_back({*held.input, output_of(held)});
  }
  for (const Storage& held : storages_) {
    if (!held.quantization || !outputs.contains(&held)) continue;
    const Quantization& parameters = *held.quantization;
    const auto parameter = [&](Ref source) -> QuantizedOutput::Parameter {
      const std::optional<Scalar> known = known_element(source.value());
      if (known && !parameters.axis) return *known;
      return result_of(source.handle);
    };
    lowered.quantized.push_back({outputs.at(&held), parameter(parameters.scale),
                                 parameter(parameters.zero_point), parameters.axis});
  }
  lowered.graph = builder_.finish();
  return lowered;
}

}  // namespace glow::aten
