// Einstein summation, as one batched matrix product for each pair of operands.
#include <algorithm>
#include <cctype>
#include <map>

#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/aten/views.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

// A letter's code, or -n for the axis of the ellipsis that is n from its end.
using Labels = std::vector<int64_t>;

// `ellipsis` is the number of axes that "..." stands for.
Labels parse(std::string_view term, int64_t ellipsis) {
  Labels labels;
  const size_t dots = term.find("...");
  for (size_t i = 0; i < term.size(); ++i) {
    if (i == dots) {
      for (int64_t label = -ellipsis; label < 0; ++label) labels.push_back(label);
      i += 2;
    } else {
      decline_unless(std::isalpha(static_cast<unsigned char>(term[i])) != 0,
                     "the equation is malformed");
      labels.push_back(term[i]);
    }
  }
  return labels;
}

// A view with an axis for each of `all` labels, of extent 1 if the operand lacks it.
Ref aligned(Ref x, const Labels& own, const Labels& all) {
  op::Reindex reindex{Shape(all.size(), 1), Shape(own.size()), {}};
  for (int64_t source = 0; source < x.rank(); ++source) {
    const int64_t axis = std::ranges::find(all, own[source]) - all.begin();
    decline_unless(x.extent(source) == x.extent(std::ranges::find(own, own[source]) - own.begin()),
                   "a repeated label has two extents");
    reindex.shape[axis] = x.extent(source);
    reindex.terms.push_back({axis, source, 1});
  }
  return x.view(reindex);
}

// Aligns the operands with the result's labels first, and returns how many those are.
int64_t align(std::string equation, std::vector<Ref>& operands) {
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::istringstream terms(equation.substr(0, arrow) + ",");
  std::vector<Labels> inputs;
  std::map<int64_t, int> uses;
  for (std::string term; std::getline(terms, term, ',');) {
    decline_unless(inputs.size() < operands.size(), "there are more terms than operands");
    const int64_t rank = operands[inputs.size()].rank();
    inputs.push_back(parse(term, rank - std::ssize(parse(term, 0))));
    decline_unless(std::ssize(inputs.back()) == rank, "a term does not suit its operand's rank");
    for (int64_t label : inputs.back()) ++uses[label];
  }
  decline_unless(inputs.size() == operands.size(), "there are fewer terms than operands");

  Labels all;
  if (arrow != std::string::npos) {
    all = parse(equation.substr(arrow + 2), uses.empty() ? 0 : -uses.begin()->first);
  } else {
    for (const auto& [label, count] : uses) {
      if (label < 0 || count == 1) all.push_back(label);
    }
  }
  for (int64_t label : all) {
    decline_unless(uses.erase(label) == 1, "a label of the result is repeated or unknown");
  }
  const int64_t kept = std::ssize(all);
  for (const auto& summed : uses) all.push_back(summed.first);
  for (size_t i = 0; i < operands.size(); ++i) operands[i] = aligned(operands[i], inputs[i], all);
  return kept;
}

Ref summed(const Site& call, Ref x, const Axes& axes) {
  if (axes.empty()) return x;
  const DType dtype = is_float(x.dtype()) ? x.dtype() : DType::I64;
  return call.fresh(reduce(ScalarOp::Add, x.computed(dtype), axes), dtype);
}

// The product, summed over `axes`.
Ref contracted(const Site& call, Ref a, Ref b, Axes axes) {
  const auto only_in = [&](Ref x, Ref other) {
    Axes found = axes;
    std::erase_if(found,
                  [&](int64_t axis) { return x.extent(axis) == 1 || other.extent(axis) != 1; });
    return found;
  };
  const Axes in_a = only_in(a, b), in_b = only_in(b, a);
  a = summed(call, a, in_a);
  b = summed(call, b, in_b);
  std::erase_if(axes, [&](int64_t axis) { return a.extent(axis) == 1; });
  const DType dtype = promote(a.dtype(), b.dtype());
  if (axes.empty())
    return call.elementwise(numeric(a.computed(dtype)) * numeric(b.computed(dtype)), dtype, {a, b});

  Axes batch, rows, columns;
  for (int64_t axis : without_axes(all_axes(a.rank()), axes)) {
    (a.extent(axis) == 1 ? columns : b.extent(axis) == 1 ? rows : batch).push_back(axis);
  }
  if (!rows.empty() && !columns.empty() && columns.back() < rows.front()) {
    std::swap(a, b);
    std::swap(rows, columns);
  }
  Shape shape = broadcast_shapes(a.shape(), b.shape());
  const auto joined = [](std::initializer_list<Axes> groups) {
    Axes order;
    for (const Axes& group : groups) order.insert(order.end(), group.begin(), group.end());
    return order;
  };
  const auto extents = [&](const Axes& group) {
    Shape picked;
    for (int64_t axis : group) picked.push_back(shape[axis]);
    return picked;
  };
  const auto matrices = [&](Ref x, const Axes& down, const Axes& across, const Axes& unused) {
    Shape merged = extents(batch);
    merged.insert(merged.end(), {numel(extents(down)), numel(extents(across))});
    return reshape(permute(x.value(), joined({batch, down, across, unused})), merged);
  };
  const Value result = product(matrices(a, rows, axes, columns), matrices(b, axes, columns, rows));
  for (int64_t axis : axes) shape[axis] = 1;
  const Axes order = joined({batch, rows, axes, columns});

  return permuted(call.fresh(reshape(result, extents(order)), dtype), inverse(order));
}

Returns einsum(const Site& call) {
  std::vector<Ref> operands = call.tensors("tensors");
  expect_same_dtype(operands);
  const int64_t kept = align(call.string("equation"), operands);
  Shape shape;
  for (Ref x : operands) shape = broadcast_shapes(shape, x.shape());
  const Axes to_sum = axes_from(kept, std::ssize(shape));

  // A path names pairs of operands, whose product then goes to the end of the list.
  const std::vector<int64_t> path = call.integers("path");
  decline_unless(!call.has("path") || path.size() + 2 == 2 * operands.size(),
                 "the path is malformed");
  for (size_t step = 0; operands.size() > 1; step += 2) {
    const auto [i, j] = path.empty()
                            ? std::pair<int64_t, int64_t>{0, 1}
                            : std::pair<int64_t, int64_t>(std::minmax(path[step], path[step + 1]));
    decline_unless(i >= 0 && i < j && j < std::ssize(operands), "the path is malformed");
    const Ref a = operands[i], b = operands[j];
    operands.erase(operands.begin() + j);
    operands.erase(operands.begin() + i);
    Axes finished = to_sum;
    std::erase_if(finished, [&](int64_t axis) {
      return std::ranges::any_of(operands, [&](Ref x) { return x.extent(axis) != 1; });
    });
    const Ref next = contracted(call, a, b, finished);
    operands.insert(path.empty() ? operands.begin() : operands.end(), next);
  }
  const Ref result =
      call.tensors("tensors").size() == 1 ? summed(call, operands[0], to_sum) : operands[0];
  shape.resize(kept);
  return reshaped(call, result, shape);
}

}  // namespace

void add_einsum_rules(Rules& rules) { rules.add("einsum", "default", einsum); }

}  // namespace glow::aten
