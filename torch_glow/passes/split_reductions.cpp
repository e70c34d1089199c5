#include <algorithm>

#include "torch_glow/ir/rewrite.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/passes/passes.h"

namespace glow {
namespace {

// Smaller reductions are over before a second thread has started.
constexpr int64_t kLeastElements = 1 << 16;
// Fewer rows than this keep too few threads busy; a part then has about this many elements.
constexpr int64_t kEnoughRows = 16, kPartElements = 1 << 13;
// A kernel that sums columns reads this many rows side by side, and prefetchers follow them all.
constexpr int64_t kRowsAtOnce = 16;
// Columns that stay in the second-level cache can be read in any order.
constexpr int64_t kCachedElements = 1 << 17;
// On a GPU a block takes a row, or a few dozen columns, and it takes over a hundred to fill one.
constexpr int64_t kGpuRows = 128, kGpuColumns = 1 << 14, kGpuPartLength = 256, kMostGpuParts = 1024;

Value reduce_in_parts(Value x, const op::Reduce& whole, int64_t axis, int64_t part) {
  const int64_t count = x.extent(axis) / part, rest = x.extent(axis) % part;
  Shape shape = x.shape();
  shape[axis] = part;
  shape.insert(shape.begin() + axis, count);
  Axes within;
  for (int64_t folded : whole.axes) within.push_back(folded < axis ? folded : folded + 1);
  const Value parts =
      reduce(whole.combine, reshape(slice(x, axis, 0, count * part), shape), within);

  shape = parts.shape();
  shape.erase(shape.begin() + axis + 1);
  const Value total = reduce(whole.combine, reshape(parts, shape), {axis});
  if (rest == 0) return total;
  return map(whole.combine,
             {total, reduce(whole.combine, slice(x, axis, count * part, rest), whole.axes)});
}

}  // namespace

Graph split_reductions(const Graph& graph, const PassOptions& options) {
  Layouts layouts(graph);
  return rewrite(
      graph, [&](Builder&, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        const auto* whole = graph[id].as<op::Reduce>();
        if (whole == nullptr || numel(operands[0].shape()) < kLeastElements) return std::nullopt;
        const Shape shape = operands[0].shape();
        const int64_t results = numel(graph[id].type.shape), length = numel(shape) / results;
        Axes order = order_of(layouts.strides(graph[id].operands[0]));
        std::erase_if(order, [&](int64_t axis) { return shape[axis] == 1; });
        const auto is_folded = [&](int64_t axis) {
          return std::ranges::count(whole->axes, axis) > 0;
        };

        int64_t part_length = 0;
        if (is_folded(order.back())) {
          if (results < (options.for_gpu ? kGpuRows : kEnoughRows)) part_length = kPartElements;
        } else if (options.for_gpu) {
          if (results < kGpuColumns) part_length = std::max(kGpuPartLength, length / kMostGpuParts);
        } else if (length * shape[order.back()] >= kCachedElements) {
          part_length = std::max(kRowsAtOnce, kPartElements / shape[order.back()]);
        }
        if (part_length == 0 || length < 4 * part_length) return std::nullopt;
        const int64_t axis = *std::ranges::find_if(order, is_folded);
        const int64_t part = std::max<int64_t>(1, part_length / (length / shape[axis]));
        return reduce_in_parts(operands[0], *whole, axis, part);
      });
}

}  // namespace glow
