// Matmuls and convolutions as batches of sums over a depth, and the choice of how to compute them.
#include <algorithm>

#include "backends/cuda/steps/library_steps.h"
#include "torch_glow/kernels/coordinates.h"

namespace glow::cuda {
namespace {

// With no more rows, columns or depth than this, a tile would be mostly padding.
constexpr int64_t kThin = 2, kThinGroup = 4;
// A library's product needs a second kernel for its epilogue. On an H100 it is faster all the same
// from about so many multiplications and such a depth on, unless few rows only wait for the
// weights.
constexpr int64_t kLeastForLibrary = 1 << 29, kLeastLibraryDepth = 512, kFewRows = 32;
// Doubles do not go through tensor cores here.
constexpr int64_t kLeastDoublesForLibrary = 1 << 22;
// Smaller products of floats take about as long as their launch, and keep plain multiply-adds.
constexpr int64_t kLeastSplit = 1 << 20;

struct Product {
  Extents extents;
  Shape depth_axes;  // Their row-major position is the depth.
  Element left, right;
  DType dtype = DType::F32;  // The operands'.
  bool batches_in_columns = false, tf32 = false;
  bool right_by_depth = false, right_is_given = false;  // As in ProductForm and TiledProduct.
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

Arithmetic arithmetic_for(const Product& product) {
  if (is_half(product.dtype)) return Arithmetic::Tensor;
  if (product.dtype == DType::F64) return Arithmetic::Plain;
  if (product.tf32) return Arithmetic::Tensor;
  return product.extents.multiplications() >= kLeastSplit ? Arithmetic::Split : Arithmetic::Plain;
}

Reader right_reader(const Product& product, const Tiling& tiling) {
  const Extents& extents = product.extents;
  if (!product.right_by_depth)
    return make_reader(product.right, extents.batches, extents.columns, extents.depth,
                       tiling.stage_depth);
  const Element element = [&](BodyBuilder& builder, const Index& batch, const Index& depth,
                              const Index& column, InstrId) {
    return product.right(builder, batch, column, depth,
                         builder.within({depth, column}, {extents.depth, extents.columns}));
  };
  return make_reader(element, extents.batches, round_up(extents.depth, tiling.stage_depth),
                     round_up(extents.columns, tiling.columns));
}

void write_product(StepWriter& writer, const Product& product, const Body& epilogue,
                   const std::function<bool()>& try_library) {
  const Extents& extents = product.extents;
  const StepContext& context = writer.context;
  if (is_thin(extents)) return writer.launch(as_reduction(product, epilogue));
  if (is_for_library(extents, product.dtype, context.features) && try_library()) return;
  const ProductForm form{extents, product.dtype, arithmetic_for(product), product.right_by_depth};
  const Tiling tiling =
      choose_tiling(form, std::max(1, context.gpu.multiprocessors / writer.siblings),
                    context.features.clusters && context.gpu.architecture >= 90);
  writer.launch(tile_kernel(
      {form, tiling,
       make_reader(product.left, extents.batches, extents.rows, extents.depth, tiling.stage_depth),
       right_reader(product, tiling), epilogue, product.batches_in_columns,
       product.depth_axes.back() < extents.depth, product.right_is_given},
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

bool is_for_library(const Extents& extents, DType dtype, const Features& features) {
  const double work = extents.multiplications();
  const bool is_large =
      extents.batches * extents.rows > kFewRows &&
      (dtype == DType::F64 ? work > kLeastDoublesForLibrary
                           : work > kLeastForLibrary && extents.depth >= kLeastLibraryDepth);
  return features.libraries && !is_thin(extents) && (is_large || !features.tiles);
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
  product.right_by_depth = right.strides->back() == 1 && right.strides->end()[-2] != 1;
  product.right_is_given = writer.is_given(right.slot);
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
                        writer.context.placement.tf32_conv,
                        false,
                        writer.is_given(filters.slot)};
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
  const auto reader = [&](size_t operand, int64_t rows, int64_t depth) {
    return make_reader(matrix_element(kernel.operands[operand], batch), attention.batches, rows,
                       depth, kAttentionPadding);
  };
  attention.query = reader(0, attention.queries, attention.key_width);
  attention.key = reader(1, attention.keys, attention.key_width);
  attention.value = reader(2, attention.keys, attention.value_width);
  if (kernel.operands.size() > 3) attention.mask = reader(3, attention.queries, attention.keys);
  attention.epilogue = kernel.body;
  writer.launch(attention_kernel(attention, writer.target()));
}

}  // namespace glow::cuda
