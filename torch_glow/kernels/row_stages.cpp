#include "torch_glow/kernels/row_stages.h"

#include <algorithm>

namespace glow {
namespace {

// A store and a load are cheaper than computing a value of this cost again.
constexpr int kWorthKeeping = 3;

std::vector<KeptValue> choose_kept(const Body& body, const std::vector<RowStage>& stages,
                                   const std::vector<bool>& per_element) {
  std::vector<KeptValue> kept;
  std::vector<bool> is_kept(body.size());
  std::vector<size_t> first_stage(body.size(), SIZE_MAX);
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    std::vector<int> costs(body.size());
    for (InstrId id = 0; id < body.size(); ++id) {
      if (!per_element[id]) continue;
      costs[id] = cost(body[id]);
      Instr::for_each_use(body[id], [&](InstrId use) { costs[id] += costs[use]; });
      costs[id] = is_kept[id] ? 1 : std::min(costs[id], kWorthKeeping);
    }
    std::vector<bool> needed(body.size());
    for (InstrId id : stages[stage].reductions) needed[body[id].operands[0]] = true;
    for (const Store* store : stages[stage].stores) needed[store->value] = true;
    for (InstrId id = body.size(); id-- > 0;) {
      if (!needed[id] || !per_element[id] || is_kept[id]) continue;
      if (first_stage[id] < stage && costs[id] >= kWorthKeeping && is_float(body[id].dtype)) {
        is_kept[id] = true;
        kept.push_back({id, first_stage[id]});
        continue;
      }
      first_stage[id] = std::min(first_stage[id], stage);
      Instr::for_each_use(body[id], [&](InstrId use) { needed[use] = true; });
    }
  }
  return kept;
}

}  // namespace

RowStages plan_row_stages(const Body& body, bool keep) {
  RowStages plan;
  const auto stage_at = [&](size_t depth) -> RowStage& {
    plan.stages.resize(std::max(plan.stages.size(), depth + 1));
    return plan.stages[depth];
  };
  std::vector<size_t> depths(body.size());
  for (InstrId id = 0; id < body.size(); ++id) {
    Instr::for_each_use(body[id],
                        [&](InstrId use) { depths[id] = std::max(depths[id], depths[use]); });
    if (body[id].kind == Instr::Kind::Reduce) stage_at(depths[id]++).reductions.push_back(id);
  }
  const std::vector<bool> per_element = varies_with(body, body.inner);
  for (const Store& store : body.stores) {
    const bool each = std::ranges::any_of(
        store.index.terms, [&](const auto& term) { return per_element[term.value]; });
    (each ? stage_at(depths[store.value]).stores : plan.row_stores).push_back(&store);
  }
  if (keep) plan.kept = choose_kept(body, plan.stages, per_element);
  return plan;
}

}  // namespace glow
