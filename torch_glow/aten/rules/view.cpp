// Operators whose results share their operand's memory, and the forms of them that copy.
#include <algorithm>

#include "torch_glow/aten/rules.h"
#include "torch_glow/aten/views.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

int64_t axis_of(const Site& call, Ref x) {
  decline_unless(x.rank() > 0, "a 0-dim tensor has no axis");
  return wrap_axis(call.integer("dim"), x.rank());
}

int64_t axis_of(const Site& call) { return axis_of(call, call.self()); }

// The shape in the second argument, or that of the tensor there.
Shape target_shape(const Site& call) {
  if (call.has("other")) return call.tensor("other").shape();
  return call.integers(call.has("size") ? "size" : "shape");
}

Returns view(const Site& call) {
  const Ref result = reshaped(call, call.self(), target_shape(call));
  decline_unless(result.shares_storage(call.self()), "the strides do not allow this view");
  return result;
}

Returns flatten(const Site& call) {
  const Ref x = call.self();
  const int64_t first = wrap_axis(call.integer("start_dim"), x.rank());
  const int64_t last = wrap_axis(call.integer("end_dim"), x.rank());
  decline_unless(first <= last, "the first axis comes after the last");
  if (x.rank() == 0) return reshaped(call, x, {1});
  if (first == last) return x;
  Shape shape = x.shape();
  shape[last] = numel(Shape(shape.begin() + first, shape.begin() + last + 1));
  shape.erase(shape.begin() + first, shape.begin() + last);
  return reshaped(call, x, shape);
}

Returns unflatten(const Site& call) {
  const Ref x = call.self();
  const int64_t axis = axis_of(call);
  const Shape sizes = call.integers("sizes");
  decline_unless(!sizes.empty(), "there are no sizes");
  const Shape parts = resolved_shape(sizes, x.extent(axis));
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + axis), parts.begin(), parts.end());
  return reshaped(call, x, shape);
}

// Takes the element at `index` of each of the axes.
Ref without(Ref x, const Axes& axes, int64_t index = 0) {
  op::Reindex reindex{without_axes(x.shape(), axes), Shape(x.rank(), index), {}};
  for (int64_t source : without_axes(all_axes(x.rank()), axes)) {
    reindex.start[source] = 0;
    reindex.terms.push_back({std::ssize(reindex.terms), source, 1});
  }
  return x.view(reindex);
}

Returns squeeze(const Site& call) {
  const Ref x = call.self();
  Axes axes = call.has("dim") ? wrap_axes(call.integers("dim"), x.rank()) : all_axes(x.rank());
  std::erase_if(axes, [&](int64_t axis) { return x.rank() == 0 || x.extent(axis) != 1; });
  return without(x, axes);
}

Ref selected(const Site& call, Ref x) {
  const int64_t axis = axis_of(call, x), extent = x.extent(axis);
  const int64_t index = call.integer("index");
  decline_unless(index >= -extent && index < extent, "the index ", index, " is out of range");
  return without(x, {axis}, index < 0 ? index + extent : index);
}

Ref swapped(Ref x, int64_t a, int64_t b) {
  Axes order = all_axes(x.rank());
  a = wrap_axis(a, x.rank());
  b = wrap_axis(b, x.rank());
  if (a != b) std::swap(order[a], order[b]);
  return permuted(x, order);
}

Returns reverse_axes(const Site& call) {
  const Ref x = call.self();
  decline_unless(call.op() != "t" || x.rank() <= 2, "expected at most 2 axes");
  Axes order = all_axes(x.rank());
  std::ranges::reverse(order);
  return permuted(x, order);
}

Returns move_axes(const Site& call) {
  const Ref x = call.self();
  const Axes from = wrap_axes(call.integers("source"), x.rank());
  const Axes to = wrap_axes(call.integers("destination"), x.rank());
  decline_unless(from.size() == to.size(), "expected as many destinations as sources");
  Axes order = without_axes(all_axes(x.rank()), from);
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const auto moved = std::ranges::find(to, axis);
    if (moved != to.end()) order.insert(order.begin() + axis, from[moved - to.begin()]);
  }
  return permuted(x, order);
}

// Python's x[start:end:step].
Ref python_slice(Ref x, int64_t axis, int64_t start, int64_t end, int64_t step = 1) {
  decline_unless(step > 0, "the step is not positive");
  const int64_t extent = x.extent(axis);
  start = std::clamp<int64_t>(start < 0 ? start + extent : start, 0, extent);
  end = std::clamp(end < 0 ? end + extent : end, start, extent);
  step = std::min(step, extent + 1);
  return sliced(x, axis, start, ceil_div(end - start, step), step);
}

Ref slice_of(const Site& call, Ref x) {
  return python_slice(x, axis_of(call, x), call.integer("start", 0), call.integer("end", INT64_MAX),
                      call.integer("step"));
}

Returns narrow(const Site& call) {
  const int64_t axis = axis_of(call), start = call.integer("start");
  return sliced(call.self(), axis, start < 0 ? start + call.self().extent(axis) : start,
                call.integer("length"));
}

Returns pieces(const Site& call, const Shape& sizes) {
  const int64_t axis = axis_of(call);
  std::vector<Ref> parts;
  int64_t start = 0;
  for (int64_t size : sizes) {
    parts.push_back(sliced(call.self(), axis, start, size));
    start += size;
  }
  decline_unless(start == call.self().extent(axis), "the sizes do not add up to the extent");
  return Returns::list(parts);
}

Returns even_pieces(const Site& call, int64_t size) {
  const int64_t extent = call.self().extent(axis_of(call));
  decline_unless(size > 0 || (size == 0 && extent == 0), "the size of a piece is not positive");
  if (size >= extent) return pieces(call, {extent});
  Shape sizes(extent / size, size);
  if (extent % size != 0) sizes.push_back(extent % size);
  return pieces(call, sizes);
}

int64_t piece_count(const Site& call, std::string_view name) {
  constexpr int64_t kMost = 1 << 16;
  const int64_t count = call.integer(name);
  decline_unless(count > 0 && count <= kMost, "it cannot make ", count, " pieces");
  return count;
}

Returns chunk(const Site& call) {
  const int64_t count = piece_count(call, "chunks"), extent = call.self().extent(axis_of(call));
  return extent == 0 ? pieces(call, Shape(count)) : even_pieces(call, ceil_div(extent, count));
}

Returns split_into_sections(const Site& call) {
  const int64_t count = piece_count(call, "sections"), extent = call.self().extent(axis_of(call));
  Shape sizes(count, extent / count);
  std::fill_n(sizes.begin(), extent % count, extent / count + 1);
  return pieces(call, sizes);
}

Returns split_at_indices(const Site& call) {
  Shape ends = call.integers("indices");
  ends.push_back(INT64_MAX);
  std::vector<Ref> parts;
  for (size_t i = 0; i < ends.size(); ++i) {
    parts.push_back(python_slice(call.self(), axis_of(call), i == 0 ? 0 : ends[i - 1], ends[i]));
  }
  return Returns::list(parts);
}

Returns unbind(const Site& call) {
  const int64_t axis = axis_of(call);
  std::vector<Ref> parts(call.self().extent(axis));
  for (int64_t i = 0; i < std::ssize(parts); ++i) parts[i] = without(call.self(), {axis}, i);
  return Returns::list(parts);
}

Ref diagonal_of(const Site& call, Ref x) {
  const Axes pair = wrap_axes({call.integer("dim1"), call.integer("dim2")}, x.rank());
  const int64_t rows = x.extent(pair[0]), columns = x.extent(pair[1]);
  const int64_t offset = std::clamp(call.integer("offset"), -rows, columns);
  const int64_t row = std::max<int64_t>(-offset, 0), column = std::max<int64_t>(offset, 0);
  op::Reindex reindex{without_axes(x.shape(), pair), Shape(x.rank()), {}};
  for (int64_t source : without_axes(all_axes(x.rank()), pair)) {
    reindex.terms.push_back({std::ssize(reindex.terms), source, 1});
  }
  for (int64_t source : pair) reindex.terms.push_back({x.rank() - 2, source, 1});
  reindex.shape.push_back(std::min(rows - row, columns - column));
  if (reindex.shape.back() > 0) {
    reindex.start[pair[0]] = row;
    reindex.start[pair[1]] = column;
  }
  return x.view(reindex);
}

// Only the memory of `x` itself can be reached.
Ref restrided(const Site& call, Ref x) {
  const Geometry wanted{call.integers("size"), call.integers("stride")};
  decline_unless(!call.has("storage_offset") || x.knows_offset(),
                 "the tensor's place in its storage is not known");
  const int64_t own = x.geometry().offset, count = numel(x.shape());
  const int64_t first = std::max<int64_t>(call.integer("storage_offset", own), -1) - own;
  decline_unless(is_dense(x.geometry()) && wanted.shape.size() == wanted.strides.size(),
                 "expected a tensor without gaps, and a stride for each axis");
  op::Reindex reindex{wanted.shape, {first}, {}};
  auto last = static_cast<double>(first);
  for (int64_t axis = 0; axis < std::ssize(wanted.shape); ++axis) {
    const int64_t extent = wanted.shape[axis], stride = wanted.strides[axis];
    decline_unless(extent > 0 && stride >= 0, "the view is empty, or has a negative stride");
    reindex.terms.push_back({axis, 0, stride});
    last += static_cast<double>(extent - 1) * static_cast<double>(stride);
  }
  decline_unless(first >= 0 && last < static_cast<double>(count),
                 "the view reaches outside the tensor");
  const Ref memory = permuted(x, order_of(x.strides())).view({count}, {1});
  if (!is_dense(wanted)) return memory.view(reindex);

  // A reshape and a permutation fuse better, and can be written to without a scatter.
  const Axes order = order_of(wanted.strides);
  Shape nested;
  op::Reindex back{wanted.shape, Shape(order.size()), {}};
  for (int64_t axis : order) {
    back.terms.push_back({axis, std::ssize(nested), 1});
    nested.push_back(wanted.shape[axis]);
  }
  return reshaped(call, sliced(memory, 0, first, numel(nested)), nested).view(back, wanted.strides);
}

Returns unfold(const Site& call) {
  const Ref x = call.self();
  const int64_t axis = wrap_axis(call.integer("dimension"), x.rank());
  const int64_t size = call.integer("size"), step = call.integer("step");
  const int64_t extent = x.rank() == 0 ? 1 : x.extent(axis);
  decline_unless(size >= 0 && size <= extent && step > 0, "the window does not fit");
  op::Reindex reindex = identity_reindex(x.shape());
  reindex.shape.push_back(size);
  if (x.rank() == 0) return x.view(reindex, {1});
  reindex.shape[axis] = (extent - size) / step + 1;
  reindex.terms[axis].step = step;
  reindex.terms.push_back({x.rank(), axis, 1});
  return x.view(reindex);
}

Returns broadcast_tensors(const Site& call) {
  std::vector<Ref> tensors = call.tensors("tensors");
  Shape shape;
  for (Ref x : tensors) shape = broadcast_shapes(shape, x.shape());
  for (Ref& x : tensors) x = x.shape() == shape ? x : expanded(x, shape);
  return Returns::list(tensors);
}

Returns meshgrid(const Site& call) {
  std::vector<Ref> grids = call.tensors("tensors");
  expect_same_dtype(grids);
  const std::string indexing = call.string("indexing", "ij");
  decline_unless(indexing == "ij" || indexing == "xy", "there is no indexing ", indexing);
  Axes axes = all_axes(std::ssize(grids));
  if (indexing == "xy" && axes.size() > 1) std::swap(axes[0], axes[1]);
  Shape shape;
  for (int64_t i : axes) shape.push_back(numel(grids[i].shape()));
  for (size_t i = 0; i < grids.size(); ++i) {
    decline_unless(grids[i].rank() <= 1, "expected vectors");
    Shape line(grids.size(), 1);
    line[axes[i]] = shape[axes[i]];
    grids[i] = expanded(reshaped(call, grids[i], line), shape);
  }
  return Returns::list(grids);
}

// A view that takes part of a tensor, the operator that replaces that part in a copy, and the
// view's gradient.
void add_part_rules(Rules& rules, const std::string& op, std::string_view overload,
                    Ref (*part_of)(const Site&, Ref)) {
  const auto replaced = [part_of](const Site& call, Ref whole, Ref source) {
    const Ref part = part_of(call, whole);
    decline_unless(source.shape() == part.shape(), "expected the shape ", Listed{part.shape()},
                   ", but got ", Listed{source.shape()});
    part.write(source.to(part.dtype()));
    return whole;
  };
  rules.add(op, overload, [part_of](const Site& call) { return part_of(call, call.self()); });
  rules.add(op + "_scatter", "default", [replaced](const Site& call) {
    return replaced(call, strided_like(call, call.self().value(), call.self()), call.tensor("src"));
  });
  if (op == "as_strided") return;
  rules.add(op + "_backward", "default", [replaced](const Site& call) {
    const DType dtype = call.self().dtype();
    const Value zeros = call.builder().fill(0.0, dtype, call.integers("input_sizes"));
    return replaced(call, call.fresh(zeros, dtype), call.self());
  });
}

Returns copy_of_view(const Site& call) {
  Call plain = call.whole();
  plain.op.remove_suffix(std::string_view("_copy").size());
  if (plain.op == "aten::view") plain.op = "aten::reshape";
  const Rule* rule = Rules::find(plain.op, plain.overload);
  decline_unless(rule != nullptr, "there is no rule for this overload");
  Returns results = (*rule)(call.at(plain));
  Argument& result = results.values.at(0);
  auto* list = std::get_if<std::vector<Argument>>(&result.held);
  for (Argument& each : list ? std::span(*list) : std::span(&result, 1))
    each.held = call.fresh(call.ref(each).value(), call.self().dtype()).handle;
  return results;
}

}  // namespace

void add_view_rules(Rules& rules) {
  rules.add("view view_as _unsafe_view", "default", view);
  rules.add("reshape reshape_as", "default",
            [](const Site& call) { return reshaped(call, call.self(), target_shape(call)); });
  rules.add("expand expand_as broadcast_to", "default",
            [](const Site& call) { return expanded(call.self(), target_shape(call)); });
  rules.add("detach alias prim::data", "default", [](const Site& call) {
    return call.self().view(identity_reindex(call.self().shape()));
  });
  rules.add("flatten", "using_ints", flatten);
  rules.add("unflatten", "int", unflatten);
  rules.add("squeeze", "default dim dims", squeeze);
  rules.add("unsqueeze", "default", [](const Site& call) {
    return unsqueezed(call.self(), wrap_axis(call.integer("dim"), call.self().rank() + 1));
  });
  rules.add("permute", "default", [](const Site& call) {
    return permuted(call.self(), wrap_axes(call.integers("dims"), call.self().rank()));
  });
  rules.add("transpose swapdims", "default int", [](const Site& call) {
    return swapped(call.self(), call.integer("dim0"), call.integer("dim1"));
  });
  rules.add("swapaxes", "default", [](const Site& call) {
    return swapped(call.self(), call.integer("axis0"), call.integer("axis1"));
  });
  rules.add("mT mH adjoint", "default a",
            [](const Site& call) { return swapped(call.self(), -2, -1); });
  rules.add("t numpy_T", "default a", reverse_axes);
  rules.add("movedim moveaxis", "int intlist", move_axes);
  add_part_rules(rules, "select", "int", selected);
  add_part_rules(rules, "slice", "Tensor", slice_of);
  add_part_rules(rules, "diagonal", "default", diagonal_of);
  add_part_rules(rules, "as_strided", "default", restrided);
  rules.add("narrow", "default", narrow);
  rules.add("split unsafe_split", "Tensor",
            [](const Site& call) { return even_pieces(call, call.integer("split_size")); });
  rules.add("split", "sizes",
            [](const Site& call) { return pieces(call, call.integers("split_size")); });
  rules.add("split split_with_sizes unsafe_split_with_sizes", "default",
            [](const Site& call) { return pieces(call, call.integers("split_sizes")); });
  rules.add("chunk unsafe_chunk", "default", chunk);
  rules.add("tensor_split", "sections", split_into_sections);
  rules.add("tensor_split", "indices", split_at_indices);
  rules.add("unbind", "int", unbind);
  rules.add("unfold", "default", unfold);
  rules.add("broadcast_tensors", "default", broadcast_tensors);
  rules.add("meshgrid", "default indexing", meshgrid);
  rules.add(
      "alias_copy detach_copy diagonal_copy expand_copy permute_copy select_copy slice_copy "
      "split_copy split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_copy "
      "unsqueeze_copy view_copy",
      "default int Tensor dim dims", copy_of_view);
}

}  // namespace glow::aten
