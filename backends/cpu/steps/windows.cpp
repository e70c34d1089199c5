#include "backends/cpu/steps/windows.h"

#include "backends/cpu/steps/tiles.h"
#include "torch_glow/kernels/winograd.h"

namespace glow::cpu {
namespace {

bool is_plain(const Windows::Axis& axis) { return axis.window == 1 && !axis.pads(); }

}  // namespace

Windows::Windows(const std::vector<Axis>& axes) {
  const bool padded = std::ranges::any_of(axes, &Axis::pads);
  for (Axis axis : axes) {
    taps_ *= axis.window;
    if (!padded) {
      std::vector<int64_t> offsets;
      for (int64_t outer : offsets_) {
        for (int64_t tap = 0; tap < axis.window; ++tap)
          offsets.push_back(outer + tap * axis.dilation * axis.byte_stride);
      }
      offsets_ = std::move(offsets);
      axis.window = 1;
    }
    if (is_plain(axis)) {
      if (axis.positions == 1) continue;
      axis = {axis.positions, axis.positions, axis.byte_stride * axis.stride};
      if (!axes_.empty() && is_plain(axes_.back()) &&
          axes_.back().byte_stride == axis.byte_stride * axis.positions) {
        axis.extent = axis.positions *= axes_.back().positions;
        axes_.pop_back();
      }
    }
    axes_.push_back(axis);
  }
  if (axes_.empty()) axes_.emplace_back();
}

std::vector<Windows::Axis> Windows::axes_of(const Kernel& convolution) {
  const Node& node = convolution.anchor.value();
  const auto& conv = *node.as<op::Conv>();
  const Shape& weights = convolution.operands[1].type.shape;
  const Shape window =
      conv.tile.empty() ? Shape(weights.begin() + 3, weights.end()) : Shape(2, kWinogradWindow);
  return axes_of(conv, window, convolution.operands[0], node.type.shape);
}

std::vector<Windows::Axis> Windows::axes_of(const op::Conv& conv, const Shape& window,
                                            const Access& input, const Shape& result) {
  std::vector<Axis> axes{{result[0], result[0], byte_stride(input, 0)}};
  for (int64_t i = 0; i < std::ssize(window); ++i) {
    axes.push_back({result[i + 2], input.type.shape[i + 2], byte_stride(input, i + 2), window[i],
                    conv.stride[i], conv.dilation[i], conv.pad_before[i]});
  }
  return axes;
}

bool Windows::pads() const { return std::ranges::any_of(axes_, &Axis::pads); }

void Windows::locate(const std::byte* input, const std::byte* padding, Range positions,
                     const std::byte** table) const {
  const int64_t length = axes_.back().positions;
  int64_t lines = 1;
  for (size_t axis = 0; axis + 1 < axes_.size(); ++axis) lines *= axes_[axis].positions;
  for (int64_t position = positions.begin; position < positions.end;) {
    const int64_t first = position % length;
    const Range run{first, std::min(length, first + positions.end - position)};
    const std::byte** next = table + (position - positions.begin);
    locate_run(input, padding, 0, position / length, lines, run, next, positions.size());
    position += run.size();
  }
  const int64_t count = positions.size();
  for (int64_t tap = 1; tap < std::ssize(offsets_); ++tap) {
    std::transform(table, table + count, table + tap * count,
                   [offset = offsets_[tap]](const std::byte* first) { return first + offset; });
  }
}

// `line` counts among the `lines` of the axes from `axis` to the last but one. A null input is
// padding.
void Windows::locate_run(const std::byte* input, const std::byte* padding, size_t axis,
                         int64_t line, int64_t lines, Range run, const std::byte**& table,
                         int64_t table_stride) const {
  const Axis& here = axes_[axis];
  if (axis + 1 < axes_.size()) {
    lines /= here.positions;
    const int64_t start = line / lines * here.stride - here.pad;
    for (int64_t tap = 0; tap < here.window; ++tap) {
      const int64_t at = start + tap * here.dilation;
      const bool inside = input != nullptr && at >= 0 && at < here.extent;
      locate_run(inside ? input + at * here.byte_stride : nullptr, padding, axis + 1, line % lines,
                 lines, run, table, table_stride);
    }
    return;
  }
  const auto extent = static_cast<uint64_t>(input == nullptr ? 0 : here.extent);
  const int64_t stride = here.stride, bytes = here.byte_stride;
  for (int64_t tap = 0; tap < here.window; ++tap, table += table_stride) {
    const std::byte** entry = table;
    int64_t at = run.begin * stride - here.pad + tap * here.dilation;
    for (int64_t i = run.size(); i > 0; --i, at += stride) {
      *entry++ = static_cast<uint64_t>(at) < extent ? input + at * bytes : padding;
    }
  }
}

}  // namespace glow::cpu
