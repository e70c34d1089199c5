#include "torch_glow/kernels/row_edges.h"

#include <algorithm>
#include <span>

#include "torch_glow/kernels/loop_order.h"

namespace glow {
namespace {

// An edge's elements are computed one by one.
constexpr int64_t kWidestEdge = 4, kMostEdgeCost = 16;
// Beside a longer row an edge costs nothing, and workers may have to divide that row.
constexpr int64_t kShortestMiddle = 16, kLongestMiddle = 1024;

bool runs_without_gaps(Body body, const Loop& loop) {
  const std::vector<bool> varies = varies_with(body, {loop});
  bool gaps = false;
  for_each_index(body, [&](const Index& index) { gaps |= is_scattered(index, loop, varies); });
  return !gaps;
}

// Appends what `edge` does at this position in each row.
void append_element(Body& into, const Body& edge, int64_t position) {
  std::vector<InstrId> ids(edge.size(), kNoInstr);
  for (size_t i = 0; i < into.outer.size(); ++i)
    ids[edge.outer[i].variable] = into.outer[i].variable;
  const auto moved = [&](const Index& index) {
    Index result{index.offset, {}};
    for (const auto& [id, coefficient] : index.terms)
      result =
          result + (ids[id] == kNoInstr ? Index{position, {}} : Index::of(ids[id])) * coefficient;
    return result;
  };
  for (InstrId id = 0; id < edge.size(); ++id) {
    Instr instr = edge[id];
    if (instr.kind == Instr::Kind::Variable) continue;
    for (InstrId& operand : instr.operands) operand = operand == kNoInstr ? kNoInstr : ids[operand];
    instr.index = moved(instr.index);
    ids[id] = append(into, std::move(instr));
  }
  for (const Store& store : edge.stores)
    into.stores.push_back({store.slot, moved(store.index), ids[store.value]});
}

}  // namespace

std::optional<Body> with_edge(Body middle, const Body& edge) {
  if (middle.inner.empty() && !middle.outer.empty()) {
    middle.inner = {middle.outer.back()};
    middle.outer.pop_back();
  }
  const size_t rank = middle.outer.size();
  if (rank == 0 || middle.inner.size() != 1 || !edge.inner.empty() || edge.outer.size() < rank ||
      edge.outer.size() > rank + 1 ||
      !std::ranges::equal(middle.outer, std::span(edge.outer).first(rank), {}, &Loop::extent,
                          &Loop::extent)) {
    return std::nullopt;
  }
  const int64_t width = edge.outer.size() > rank ? edge.outer.back().extent : 1;
  const Loop row = middle.inner[0];
  if (width > kWidestEdge || width * cost(edge) > kMostEdgeCost || row.extent < kShortestMiddle ||
      row.extent > kLongestMiddle || !runs_without_gaps(middle, row))
    return std::nullopt;
  for (int64_t position = 0; position < width; ++position) append_element(middle, edge, position);
  return middle;
}

}  // namespace glow
