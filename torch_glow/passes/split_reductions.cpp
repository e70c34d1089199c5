#include <algorithm>
#include <iterator>
#include <ranges>

#include "torch_glow/ir/rewrite.h"
#include "torch_glow/kernels/grouping.h"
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
constexpr int64_t kCachedElements = 1 << 17, kMostJoinedColumns = 512;
// On a GPU a block takes a row, or a few dozen columns, and it takes over a hundred to fill one.
constexpr int64_t kGpuRows = 128, kGpuColumns = 1 << 14, kGpuPartLength = 256, kMostGpuParts = 1024;

// Each part has `part` steps of `axis`, and the whole of the folded axes that lie inside it.
struct Split {
  int64_t axis = 0, part = 1;
  Axes inside;
};

// A divisor of the extent leaves no rest, which would take a kernel of its own.
int64_t even_part(int64_t extent, int64_t wanted) {
  for (int64_t part = wanted; 2 * part > wanted; --part) {
    if (extent % part == 0) return part;
  }
  for (int64_t part = wanted; part <= 4 * wanted; ++part) {
    if (extent % part == 0) return part;
  }
  return wanted;
}

std::optional<Split> choose_split(const Shape& shape, const Strides& strides, const Axes& folded,
                                  bool for_gpu) {
  if (numel(shape) < kLeastElements) return std::nullopt;
  int64_t length = 1;
  for (int64_t axis : folded) length *= shape[axis];
  const int64_t results = numel(shape) / length;
  Axes order = order_of(strides);
  std::erase_if(order, [&](int64_t axis) { return shape[axis] == 1; });
  const auto is_folded = [&](int64_t axis) { return std::ranges::count(folded, axis) > 0; };

  // Short axes that lie innermost are one run of columns, such as a group norm's channels.
  int64_t columns = shape[order.back()];
  if (order.size() > 1 && !is_folded(order.end()[-2]) &&
      columns * shape[order.end()[-2]] <= kMostJoinedColumns) {
    columns *= shape[order.end()[-2]];
  }

  int64_t part_length = 0;
  if (is_folded(order.back())) {
    if (results < (for_gpu ? kGpuRows : kEnoughRows)) part_length = kPartElements;
  } else if (for_gpu) {
    if (results < kGpuColumns) part_length = std::max(kGpuPartLength, length / kMostGpuParts);
  } else if (length * columns >= kCachedElements) {
    part_length = std::max(kRowsAtOnce, kPartElements / columns);
  }
  if (part_length == 0 || length < 4 * part_length) return std::nullopt;

  Axes inside;
  for (int64_t axis : order | std::views::reverse | std::views::filter(is_folded)) {
    if (shape[axis] > part_length) return Split{axis, even_part(shape[axis], part_length), inside};
    part_length /= shape[axis];
    inside.push_back(axis);
  }
  return std::nullopt;
}

// The results of siblings, which stay siblings.
std::vector<Value> reduce_in_parts(const std::vector<Value>& operands, const op::Reduce& whole,
                                   const Split& split) {
  const auto& [axis, part, inside] = split;
  Shape shape = operands[0].shape();
  const int64_t count = shape[axis] / part, rest = shape[axis] % part;
  shape[axis] = part;
  shape.insert(shape.begin() + axis, count);
  Axes within{axis + 1};
  for (int64_t folded : inside) within.push_back(folded < axis ? folded : folded + 1);

  std::vector<Value> values;
  for (Value x : operands) values.push_back(reshape(slice(x, axis, 0, count * part), shape));
  for (Value& value : values) value = reduce(whole.combine, value, within);
  shape = values[0].shape();
  shape.erase(shape.begin() + axis + 1);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = reduce(whole.combine, reshape(values[i], shape), whole.axes);
    if (rest == 0) continue;
    const Value last =
        reduce(whole.combine, slice(operands[i], axis, count * part, rest), whole.axes);
    values[i] = map(whole.combine, {values[i], last});
  }
  return values;
}

}  // namespace

Graph split_reductions(const Graph& graph, const PassOptions& options) {
  Layouts layouts(graph);
  std::vector<Value> replacements;  // Those of a node's later siblings are made with its own.
  return rewrite(graph, [&](Builder& builder, NodeId id, const std::vector<Value>& operands) {
    if (id < std::ssize(replacements)) return replacements[id];
    const Node& node = graph[id];
    const auto* whole = node.as<op::Reduce>();
    const std::optional<Split> split =
        whole == nullptr ? std::nullopt
                         : choose_split(operands[0].shape(), layouts.strides(node.operands[0]),
                                        whole->axes, options.for_gpu);
    if (!split) return replacements.emplace_back(builder.add(node.op, operands));
    std::vector<Value> folded = operands;
    for (NodeId last = id; is_sibling_of_next(graph, last); ++last)
      folded.push_back(replacements[graph[last + 1].operands[0]]);
    std::ranges::copy(reduce_in_parts(folded, *whole, *split), std::back_inserter(replacements));
    return replacements[id];
  });
}

}  // namespace glow
