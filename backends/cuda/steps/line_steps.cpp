// Scans and sorts, which work on the lines of a tensor along one axis.
#include <algorithm>

#include "backends/cuda/steps/bodies.h"
#include "backends/cuda/steps/step.h"

namespace glow::cuda {
namespace {

// A scan is cut into about so many segments in all, none of them shorter than the second number.
constexpr int64_t kWantedSegments = 4096, kLeastSegment = 1024;

Coordinates on_line(BodyBuilder& builder, Shape shape, int64_t axis, const Index& line,
                    const Index& position) {
  shape[axis] = 1;
  Coordinates at = builder.unflatten(line, shape);
  at[axis] = position;
  return at;
}

Lines lines_of(const Access& tensor, int64_t axis) {
  const Shape& shape = tensor.type.shape;
  const int64_t length = shape[axis], count = numel(shape) / length;
  const auto element = [&](BodyBuilder& builder, const Index& line, const Index&,
                           const Index& position, InstrId) {
    return builder.convert(ScalarOp::Cast,
                           load(builder, tensor, on_line(builder, shape, axis, line, position)),
                           compute_type(tensor.type.dtype));
  };
  return {count, length, make_reader(element, count, 1, length)};
}

// The epilogue, over lines and positions, that stores an anchor's result.
Body line_epilogue(const Access& result, int64_t axis) {
  const Shape& shape = result.type.shape;
  BodyBuilder builder;
  const Loop line = builder.variable(numel(shape) / shape[axis]);
  const Loop position = builder.variable(shape[axis]);
  builder.body.outer = {line, position};
  const Coordinates at =
      on_line(builder, shape, axis, Index::of(line.variable), Index::of(position.variable));
  store(builder, result, at, builder.sum(result.type.dtype));
  return std::move(builder.body);
}

}  // namespace

void write_scan(StepWriter& writer) {
  const Kernel& kernel = writer.kernel;
  const op::Scan& scan = *kernel.anchor->as<op::Scan>();
  const Lines lines = lines_of(kernel.operands[0], scan.axis);
  const int64_t segments =
      std::max<int64_t>(1, std::min(kWantedSegments / lines.count, lines.length / kLeastSegment));
  const int32_t totals =
      writer.scratch(lines.count * segments * size_of(scan_accumulator(kernel.anchor->type.dtype)));
  if (segments > 1)
    writer.launch(scan_kernel(lines, scan.combine, segments, totals, nullptr, writer.target()));
  const Body result = line_epilogue(*kernel.result, scan.axis);
  writer.launch(scan_kernel(lines, scan.combine, segments, totals, &result, writer.target()));
}

void write_sort(StepWriter& writer) {
  const Kernel& kernel = writer.kernel;
  const op::ArgSort& sort = *kernel.anchor->as<op::ArgSort>();
  const Lines lines = lines_of(kernel.operands[0], sort.axis);
  const TensorType type{DType::I64, {lines.count, lines.length}};
  int32_t order = writer.scratch(type.bytes()), spare = writer.scratch(type.bytes());
  writer.launch(sort_runs_kernel(lines, sort.descending, order, writer.target()));
  for (int64_t run = kSortedRun; run < lines.length; run *= 2) {
    writer.launch(merge_runs_kernel(lines, sort.descending, run, order, spare, writer.target()));
    std::swap(order, spare);
  }
  writer.launch(with_sum(line_epilogue(*kernel.result, sort.axis),
                         [&](BodyBuilder& builder, const Index& line, const Index& position) {
                           return load(builder, dense(order, type), {line, position});
                         }));
}

}  // namespace glow::cuda
