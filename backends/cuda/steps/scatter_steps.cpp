#include "backends/cuda/steps/bodies.h"
#include "backends/cuda/steps/step.h"
#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/kernels/loop_order.h"

namespace glow::cuda {
namespace {

using Computation = std::function<InstrId(BodyBuilder&, const Coordinates&)>;

void fill(StepWriter& writer, const Access& tensor, const Computation& value) {
  BodyBuilder builder;
  const Sweep all = sweep(builder, tensor.type.shape);
  builder.body.outer = all.loops;
  store(builder, tensor, all.at, value(builder, all.at));
  writer.launch(builder.body);
}

Computation reading(const Access& tensor, DType dtype) {
  return [&tensor, dtype](BodyBuilder& builder, const Coordinates& at) {
    return builder.convert(ScalarOp::Cast, load(builder, tensor, at), dtype);
  };
}

// Folds a value for each update into `tensor`, at the place that the update addresses.
void fold_updates(StepWriter& writer, const Access& tensor, ScalarOp combine,
                  const Computation& value) {
  const std::vector<Access>& operands = writer.kernel.operands;
  BodyBuilder builder;
  const Sweep all = sweep(builder, operands[1].type.shape);
  builder.body.outer = all.loops;
  Coordinates place;
  size_t next = 2;
  for (int64_t axis : writer.kernel.anchor->as<op::Scatter>()->axes) {
    const int64_t extent = tensor.type.shape[place.size()];
    place.push_back(axis != op::kIndexed
                        ? all.at[axis]
                        : builder.clamped(load(builder, operands[next++], all.at), extent));
  }
  store(builder, tensor, place, value(builder, all.at));
  writer.launch(pointwise_kernel(with_ordered_loops(builder.body), writer.target(), combine));
}

// Of the updates that meet in one place, the last one stays.
void write_replacement(StepWriter& writer) {
  const Access &base = writer.kernel.operands[0], &updates = writer.kernel.operands[1];
  const TensorType type{DType::I64, base.type.shape};
  const Access latest = dense(writer.scratch(type.bytes()), type);
  const Shape& shape = updates.type.shape;
  fill(writer, latest,
       [](BodyBuilder& b, const Coordinates&) { return b.literal({-1}, DType::I64); });
  fold_updates(writer, latest, ScalarOp::Max, [&](BodyBuilder& b, const Coordinates& at) {
    return b.position(dot(at, contiguous_strides(shape)));
  });
  fill(writer, *writer.kernel.result, [&](BodyBuilder& b, const Coordinates& at) {
    const InstrId number = load(b, latest, at);
    const InstrId is_updated = b.apply(ScalarOp::Le, b.literal({0}, DType::I64), number);
    const InstrId update =
        load(b, updates, b.unflatten(b.clamped(number, numel(shape)), shape), is_updated);
    return b.apply(ScalarOp::Select, is_updated, update, load(b, base, at));
  });
}

}  // namespace

void write_scatter(StepWriter& writer) {
  const Kernel& kernel = writer.kernel;
  const std::optional<ScalarOp> combine = kernel.anchor->as<op::Scatter>()->combine;
  if (!combine) return write_replacement(writer);
  const Access& result = *kernel.result;
  const DType dtype = result.type.dtype;
  decline_unless(!writer.context.placement.deterministic || !is_float(dtype) ||
                     combine == ScalarOp::Min || combine == ScalarOp::Max,
                 "it would combine floats in no fixed order, and deterministic algorithms are on");
  // Atomic operations take 4 or 8 bytes.
  const TensorType wide{size_of(dtype) >= 4 ? dtype : (is_half(dtype) ? DType::F32 : DType::I32),
                        result.type.shape};
  const Access totals = wide.dtype == dtype ? result : dense(writer.scratch(wide.bytes()), wide);
  fill(writer, totals, reading(kernel.operands[0], wide.dtype));
  fold_updates(writer, totals, *combine, reading(kernel.operands[1], wide.dtype));
  if (wide.dtype != dtype) fill(writer, result, reading(totals, dtype));
}

}  // namespace glow::cuda
