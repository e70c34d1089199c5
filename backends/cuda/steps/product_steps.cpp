// Matmuls and convolutions as batches of sums over a depth, and the choice of how to compute them.
#include <algorithm>

#include "backends/cuda/steps/library_steps.h"
#include "torch_glow/kernels/coordinates.h"

namespace glow::cuda {
namespace {

// With no more rows, columns or depth than this, a tile would be mostly padding.
constexpr int64_t kThin = 2, kThinGroup = 4;
// Up to so many rows, or multiplications, a product should take about as long as a launch does. Its
// own kernel then saves the second launch that an epilogue needs after a library.
constexpr int64_t kFewRows = 32, kFewMultiplications = 1 << 22;

struct Product {
  Extents extents;
  Shape depth_axes;  // Their row-major position is the depth.
  Element left, right;
  DType dtype = DType::F32;  // The operands'.
  bool batches_in_columns = false, tf32 = false;
};

bool is_thin(const Extents& extents) {
  const auto& [batches, rows, columns, depth] = extents;
  return std::min({rows, columns, depth}) <= kThin || (batches > 1 && columns <= kThinGroup);
}

// The sum at each result as a reduction, in one body with the epilogue.
Body as_reduction(const Product& product, const Body& epilogue) {
  const Extents& extents = product.extents;
  return with_sum(epilogue, [&](BodyBuilder& builder, Index row, Index column) {
    Index& joined = product.batches_in_columns ? column : row;
    const Coordinates parts = builder.unflatten(
        joined, {extents.batches, product.batches_in_columns ? extents.columns : extents.rows});
    joined = parts[1];
    builder.body.inner = sweep(builder, product.depth_axes).loops;
    const Index depth = flatten(builder.body.inner);
    const auto factor = [&](const Element& element, const Index& line) {
      return builder.convert(ScalarOp::Cast, element(builder, parts[0], line, depth, kNoInstr),
                             compute_type(product.dtype));
    };
    const InstrId left = factor(product.left, row);
    const InstrId term = builder.apply(ScalarOp::Mul, left, factor(product.right, column));
    return builder.body.inner.empty() ? term : builder.reduce(ScalarOp::Add, term);
  });
}

void write_product(StepWriter& writer, const Product& product, const Body& epilogue,
                   const std::function<bool()>& try_library) {
  const auto& [batches, rows, columns, depth] = product.extents;
  if (is_thin(product.extents)) return writer.launch(as_reduction(product, epilogue));
  if (writer.context.features.libraries && is_for_library(product.extents) && try_library()) return;
  writer.launch(
      tile_kernel({product.extents, make_reader(product.left, batches, rows, depth, kDepthPadding),
                   make_reader(product.right, batches, columns, depth, kDepthPadding), epilogue,
                   product.batches_in_columns, product.tf32},
                  writer.target()));
}

// The image's element that a window's tap meets, which may lie in the padding.
Element image_element(const op::Conv& conv, const Access& image, const Shape& pixels,
                      const Shape& taps) {
  return [=](BodyBuilder& builder, const Index& group, const Index& row, const Index& depth,
             InstrId guard) {
    const Coordinates pixel = builder.unflatten(row, pixels), tap = builder.unflatten(depth, taps);
    Coordinates inside;
    for (size_t i = 0; i < conv.stride.size(); ++i)
      inside.push_back(pixel[i + 1] * conv.stride[i] + tap[i] * conv.dilation[i] +
                       -conv.pad_before[i]);
    const Shape& shape = image.type.shape;
    if (const InstrId within = builder.within(inside, {shape.begin() + 2, shape.end()});
        within != kNoInstr) {
      guard = guard == kNoInstr ? within : builder.apply(ScalarOp::And, guard, within);
    }
    inside.insert(inside.begin(), {pixel[0], group * taps.back() + tap.back()});
    return load(builder, image, inside, guard);
  };
}

Element filter_element(const Access& filters, const Shape& taps) {
  return [=](BodyBuilder& builder, const Index& group, const Index& filter, const Index& depth,
             InstrId guard) {
    Coordinates at = builder.unflatten(depth, taps);
    std::rotate(at.begin(), at.end() - 1, at.end());
    at.insert(at.begin(), {group, filter});
    return load(builder, filters, at, guard);
  };
}

// A convolution whose window is one pixel, and which skips none, is a matmul.
bool write_pointwise_convolution(StepWriter& writer, const Product& product) {
  const Access &image = writer.kernel.operands[0], &filters = writer.kernel.operands[1];
  const Shape& shape = image.type.shape;
  const auto& [groups, rows, columns, depth] = product.extents;
  const op::Conv& conv = *writer.kernel.anchor->as<op::Conv>();
  const Shape none(conv.stride.size());
  if (groups > 1 || depth != shape[1] || rows * depth != numel(shape) || conv.pad_before != none ||
      conv.pad_after != none) {
    return false;
  }
  Access left = image;
  std::rotate(left.type.shape.begin() + 1, left.type.shape.begin() + 2, left.type.shape.end());
  std::rotate(left.strides->begin() + 1, left.strides->begin() + 2, left.strides->end());
  Access right{
      filters.slot, {product.dtype, Shape(shape.size() - 2, 1)}, Strides(shape.size() - 2)};
  right.type.shape.insert(right.type.shape.end(), {depth, columns});
  right.strides->insert(right.strides->end(), {(*filters.strides)[2], (*filters.strides)[1]});
  return write_blas_product(writer, left, right, writer.kernel.body, product.tf32);
}

}  // namespace

bool is_for_library(const Extents& extents) {
  const auto& [batches, rows, columns, depth] = extents;
  return !is_thin(extents) && batches * rows > kFewRows &&
         static_cast<double>(batches * rows * columns) * static_cast<double>(depth) >
             kFewMultiplications;
}

void write_matmul(StepWriter& writer, const Access& left, const Access& right,
                  const Body& epilogue) {
  const Shape &a = left.type.shape, &b = right.type.shape;
  Shape batch;
  for (size_t axis = 0; axis + 2 < a.size(); ++axis) batch.push_back(std::max(a[axis], b[axis]));
  Product product{{numel(batch), a.end()[-2], b.back(), a.back()},
                  {a.back()},
                  matrix_element(left, batch),
                  matrix_element(right, batch, true),
                  left.type.dtype};
  product.tf32 = writer.context.placement.tf32_matmul;
  // With one right operand for all batches, they are only more rows.
  bool is_shared = true;
  for (size_t axis = 0; axis < batch.size(); ++axis) is_shared &= (*right.strides)[axis] == 0;
  if (is_shared) {
    const Shape rows{product.extents.batches, product.extents.rows};
    product.extents.rows *= std::exchange(product.extents.batches, 1);
    product.left = [rows, element = product.left](BodyBuilder& builder, const Index&,
                                                  const Index& row, const Index& depth,
                                                  InstrId guard) {
      const Coordinates at = builder.unflatten(row, rows);
      return element(builder, at[0], at[1], depth, guard);
    };
  }
  write_product(writer, product, epilogue,
                [&] { return write_blas_product(writer, left, right, epilogue, product.tf32); });
}

void write_convolution(StepWriter& writer) {
  const Kernel& kernel = writer.kernel;
  const Access &image = kernel.operands[0], &filters = kernel.operands[1];
  const Shape& weights = filters.type.shape;
  Shape pixels = kernel.anchor->type.shape, taps(weights.begin() + 3, weights.end());
  pixels.erase(pixels.begin() + 1);
  taps.push_back(weights[2]);
  const Product product{{weights[0], numel(pixels), weights[1], numel(taps)},
                        taps,
                        image_element(*kernel.anchor->as<op::Conv>(), image, pixels, taps),
                        filter_element(filters, taps),
                        image.type.dtype,
                        true,
                        writer.context.placement.tf32_conv};
  write_product(writer, product, kernel.body, [&] {
    return write_pointwise_convolution(writer, product) || write_dnn_convolution(writer);
  });
}

void write_attention(StepWriter& writer) {
  const Kernel& kernel = writer.kernel;
  const Shape& result = kernel.anchor->type.shape;
  const Shape batch(result.begin(), result.end() - 2), &keys = kernel.operands[1].type.shape;
  FusedAttention attention{*kernel.anchor->as<op::Attention>(),
                           numel(batch),
                           result.end()[-2],
                           keys.end()[-2],
                           keys.back(),
                           result.back()};
  const auto reader = [&](size_t operand, int64_t rows, int64_t depth, int64_t padding) {
    return make_reader(matrix_element(kernel.operands[operand], batch), attention.batches, rows,
                       depth, padding);
  };
  const int64_t lanes = kVectorBytes / size_of(kernel.operands[0].type.dtype);
  attention.query = reader(0, attention.queries, attention.key_width, lanes);
  attention.key = reader(1, attention.keys, attention.key_width, lanes);
  attention.value = reader(2, attention.keys, attention.value_width, 1);
  if (kernel.operands.size() > 3) attention.mask = reader(3, attention.queries, attention.keys, 1);
  attention.epilogue = kernel.body;
  writer.launch(attention_kernel(attention, writer.target()));
}

}  // namespace glow::cuda
