#include "fusion/changes.h"

#include <algorithm>

#include "fusion/backends.h"
#include "fusion/views.h"
#include "torch_glow/passes/index_graph.h"

namespace glow::fusion {
namespace {

// The Interpreter takes as long for one element of an index as a copy does for so many.
constexpr int64_t kCopiedPerInterpreted = 256;

}  // namespace

Changes::Changes(const Graph& graph, std::span<const Update> updates, bool is_on_host) {
  const auto parts = changed_parts(graph, updates);
  Settings plain;
  plain.backend = "Interpreter";
  for (size_t i = 0; i < updates.size(); ++i) {
    if (parts[i].empty()) changes_.push_back({updates[i].input});
    for (const ChangedPart& part : parts[i]) {
      Change& change = changes_.emplace_back(Change{updates[i].input, part});
      if (!part.scatter || !is_on_host) continue;
      const auto indices =
          index_graph(graph, *part.scatter, numel(part.shape) / kCopiedPerInterpreted);
      if (!indices) continue;
      change.indices = make_compiler(plain)->compile(*indices);
      change.axes = graph[*part.scatter].as<op::Scatter>()->axes;
      for (const Output& output : indices->outputs)
        change.counts.push_back(numel((*indices)[output.node].type.shape));
    }
  }
}

ChangedPart Changes::narrowed(const Change& change, std::span<const void* const> sources) {
  ChangedPart part = *change.part;
  if (!change.indices) return part;
  std::vector<std::vector<int64_t>> indices;
  std::vector<void*> targets;
  for (const int64_t count : change.counts) targets.push_back(indices.emplace_back(count).data());
  if (!change.indices->run(sources, targets, 1)) return part;
  auto next = indices.begin();
  for (size_t axis = 0; axis < change.axes.size(); ++axis) {
    if (change.axes[axis] != op::kIndexed) continue;
    const auto [least, most] = std::ranges::minmax(*next++);
    const auto inside = [&](int64_t index) {
      return std::clamp<int64_t>(index, 0, part.shape[axis] - 1);
    };
    part.place.offset += inside(least) * part.place.strides[axis];
    part.shape[axis] = inside(most) - inside(least) + 1;
  }
  return part;
}

void Changes::announce(Journal& journal, const std::function<const at::Tensor&(int64_t)>& input,
                       std::span<const void* const> sources) const {
  for (const Change& change : changes_) {
    const at::Tensor& written = input(change.input);
    if (!journal.watches(written)) continue;
    if (!change.part) {
      journal.before_write(written);
      continue;
    }
    const ChangedPart part = narrowed(change, sources);
    journal.before_write(view_of(written, {part.shape, part.place.strides, part.place.offset}));
  }
}

}  // namespace glow::fusion
