#include "backends/cuda/steps/bodies.h"

namespace glow::cuda {
namespace {

Index address(const Access& tensor, const Coordinates& at) {
  Strides strides = tensor.strides.value();
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (tensor.type.shape[axis] == 1) strides[axis] = 0;
  }
  return dot(at, strides);
}

Index add_outer_loop(BodyBuilder& builder, int64_t extent) {
  return Index::of(builder.body.outer.emplace_back(builder.variable(extent)).variable);
}

}  // namespace

InstrId load(BodyBuilder& builder, const Access& tensor, const Coordinates& at, InstrId guard) {
  return builder.load(tensor.slot, tensor.type.dtype, address(tensor, at), guard);
}

void store(BodyBuilder& builder, const Access& tensor, const Coordinates& at, InstrId value) {
  builder.store(tensor.slot, address(tensor, at), value);
}

Access dense(int32_t slot, TensorType type) {
  Strides strides = contiguous_strides(type.shape);
  return {slot, std::move(type), std::move(strides)};
}

Element matrix_element(const Access& tensor, const Shape& batch, bool transposed) {
  return [=](BodyBuilder& builder, const Index& number, const Index& row, const Index& depth,
             InstrId guard) {
    Coordinates at = builder.unflatten(number, batch);
    at.insert(at.end(), {transposed ? depth : row, transposed ? row : depth});
    return load(builder, tensor, at, guard);
  };
}

Reader make_reader(const Element& element, int64_t batches, int64_t rows, int64_t depth,
                   int64_t padding) {
  BodyBuilder builder;
  const Index batch = add_outer_loop(builder, batches), row = add_outer_loop(builder, rows);
  const Index step = add_outer_loop(builder, round_up(depth, padding));
  const InstrId result = element(builder, batch, row, step, builder.within({step}, {depth}));
  ensure(result == builder.body.size() - 1, "a reader does not end with its element");
  return std::move(builder.body);
}

Body storing_epilogue(const Access& matrix) {
  BodyBuilder builder;
  const Coordinates at{add_outer_loop(builder, matrix.type.shape[0]),
                       add_outer_loop(builder, matrix.type.shape[1])};
  store(builder, matrix, at, builder.sum(matrix.type.dtype));
  return std::move(builder.body);
}

Body with_sum(const Body& epilogue,
              const std::function<InstrId(BodyBuilder&, const Index&, const Index&)>& sum) {
  BodyBuilder builder;
  const Index row = add_outer_loop(builder, epilogue.outer[0].extent);
  const Index column = add_outer_loop(builder, epilogue.outer[1].extent);
  const InstrId total = sum(builder, row, column);
  Body result = rebuild(epilogue, [&](Body& into, InstrId old, Instr instr) {
    if (into.instrs.empty()) into.instrs = builder.body.instrs;
    for (size_t i : {0, 1}) {
      if (old == epilogue.outer[i].variable) return builder.body.outer[i].variable;
    }
    return instr.kind == Instr::Kind::Sum ? total : append(into, std::move(instr));
  });
  result.inner = builder.body.inner;
  return result;
}

Body with_stored_sums(const Body& epilogue, int32_t slot, DType dtype) {
  const Access sums = dense(slot, {dtype, {epilogue.outer[0].extent, epilogue.outer[1].extent}});
  return with_sum(epilogue, [&](BodyBuilder& builder, const Index& row, const Index& column) {
    return builder.convert(ScalarOp::Cast, load(builder, sums, {row, column}), compute_type(dtype));
  });
}

}  // namespace glow::cuda
