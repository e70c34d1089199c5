#include "torch_glow/ir/pieces.h"

#include <algorithm>

namespace glow {
namespace {

// `count` of a view's elements along one of its axes.
op::Reindex narrowed(op::Reindex view, int64_t axis, int64_t first, int64_t count) {
  view.shape[axis] = count;
  for (const auto& term : view.terms) {
    if (term.axis == axis) view.start[term.source] += term.step * first;
  }
  return view;
}

}  // namespace

op::Reindex compose(const op::Reindex& outer, const op::Reindex& inner) {
  op::Reindex both{outer.shape, inner.start, {}};
  for (const auto& second : inner.terms) {
    both.start[second.source] += second.step * outer.start[second.axis];
    for (const auto& first : outer.terms) {
      if (first.source != second.axis) continue;
      both.terms.push_back({first.axis, second.source, first.step * second.step});
    }
  }
  return both;
}

Value view_of_pieces(op::Reindex view, Value whole, const std::function<bool(Value)>& may_cut) {
  if (const auto* inner = whole.node().as<op::Reindex>())
    return view_of_pieces(compose(view, *inner), whole.operand(0), may_cut);
  if (numel(view.shape) == 0 || !whole.node().is<op::Concat>())
    return whole.builder->add(std::move(view), {whole});

  const int64_t axis = whole.node().as<op::Concat>()->axis, origin = view.start[axis];
  auto moving = view.terms;
  std::erase_if(moving, [&](const auto& term) {
    return term.source != axis || term.step == 0 || view.shape[term.axis] == 1;
  });
  int64_t least = origin, most = origin;
  for (const auto& term : moving)
    (term.step < 0 ? least : most) += term.step * (view.shape[term.axis] - 1);
  const bool cuts = moving.size() == 1 && moving[0].step > 0 && may_cut && may_cut(whole);

  std::vector<Value> parts;
  int64_t end = 0;
  for (size_t i = 0; i < whole.node().operands.size(); ++i) {
    const Value piece = whole.operand(i);
    const int64_t begin = end;
    end += piece.extent(axis);
    op::Reindex own = view;
    own.start[axis] -= begin;
    if (begin <= least && most < end) return view_of_pieces(std::move(own), piece, may_cut);
    if (!cuts) continue;
    const auto count_before = [&, step = moving[0].step](int64_t place) {
      return std::clamp<int64_t>((place - origin + step - 1) / step, 0, view.shape[moving[0].axis]);
    };
    const int64_t first = count_before(begin), count = count_before(end) - first;
    if (count > 0)
      parts.push_back(view_of_pieces(narrowed(own, moving[0].axis, first, count), piece, may_cut));
  }
  return cuts ? concat(parts, moving[0].axis) : whole.builder->add(std::move(view), {whole});
}

}  // namespace glow
