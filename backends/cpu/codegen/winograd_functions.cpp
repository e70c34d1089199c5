#include "backends/cpu/codegen/functions.h"
#include "backends/cpu/codegen/primitives.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/kernels/winograd.h"

namespace glow::cpu {
namespace {

using Values = std::vector<Val>;
using Matrix = WinogradTransforms::Matrix;

struct Term {
  Val value = nullptr;
  double factor = 0;
};

// The sum of the terms, over the factor of the last.
Term scaled_sum(FunctionBuilder& f, std::vector<Term> terms) {
  std::erase_if(terms, [](const Term& term) { return term.factor == 0; });
  if (terms.empty()) return {};
  // A factor of 1 needs no product if it comes last.
  std::ranges::stable_partition(terms, [](const Term& term) { return term.factor != 1; });
  Term sum = terms.back();
  terms.pop_back();
  for (const Term& term : terms) {
    const double ratio = term.factor / sum.factor;
    sum.value = ratio == 1 ? f.ir.CreateFAdd(sum.value, term.value)
                : ratio == -1
                    ? f.ir.CreateFSub(sum.value, term.value)
                    : emit_mul_add(f, term.value,
                                   llvm::ConstantFP::get(term.value->getType(), ratio), sum.value);
  }
  return sum;
}

Val sum(FunctionBuilder& f, std::vector<Term> terms) {
  const Term total = scaled_sum(f, std::move(terms));
  return total.factor == 1
             ? total.value
             : f.ir.CreateFMul(total.value,
                               llvm::ConstantFP::get(total.value->getType(), total.factor));
}

// The rows of a pair of points share the sums of their even and of their odd terms; LLVM merges
// them.
Values transform_pixels(FunctionBuilder& f, const Matrix& matrix, const Values& pixels) {
  Values points;
  for (const auto& row : matrix) {
    std::array<std::vector<Term>, 2> parts;
    for (size_t i = 0; i < row.size(); ++i) parts[i % 2].push_back({pixels[i], row[i]});
    points.push_back(sum(f, {scaled_sum(f, parts[0]), scaled_sum(f, parts[1])}));
  }
  return points;
}

// Every result takes either the sum or the difference of each pair of points.
Values transform_products(FunctionBuilder& f, const Matrix& matrix, const Values& products) {
  Values results;
  for (const auto& row : matrix) {
    std::vector<Term> terms{{products.front(), row.front()}, {products.back(), row.back()}};
    for (size_t j = 1; j + 1 < row.size(); j += 2) {
      const Val a = products[j], b = products[j + 1];
      terms.push_back(
          {row[j] == row[j + 1] ? f.ir.CreateFAdd(a, b) : f.ir.CreateFSub(a, b), row[j]});
    }
    results.push_back(sum(f, terms));
  }
  return results;
}

// Transforms each row as `read` gives it, then each column, whose results go to `write`.
void transform_both_ways(FunctionBuilder& f,
                         Values (*transform)(FunctionBuilder&, const Matrix&, const Values&),
                         const Matrix& down, const Matrix& across, llvm::function_ref<Val()> read,
                         llvm::function_ref<void(const Values&)> write) {
  std::vector<Values> columns(across.size());
  for (size_t row = 0; row < down[0].size(); ++row) {
    Values values(across[0].size());
    for (Val& value : values) value = read();
    values = transform(f, across, values);
    for (size_t column = 0; column < values.size(); ++column)
      columns[column].push_back(values[column]);
  }
  for (const Values& column : columns) write(transform(f, down, column));
}

Matrix transposed(const Matrix& matrix) {
  Matrix columns(matrix[0].size());
  for (const auto& row : matrix) {
    for (size_t i = 0; i < row.size(); ++i) columns[i].push_back(row[i]);
  }
  return columns;
}

Matrix into_points(int64_t tile, WinogradOperand operand) {
  const WinogradTransforms transforms = winograd_transforms(tile);
  if (operand == WinogradOperand::Gradient) return transposed(transforms.output);
  return operand == WinogradOperand::Pixels ? transforms.input : transforms.filter;
}

void generate_input(FunctionBuilder& f, const Shape& tile, WinogradOperand operand) {
  using Arguments = WinogradInputArguments;
  const int lanes = f.target.lanes(DType::F32);
  const Matrix down = into_points(tile[0], operand), across = into_points(tile[1], operand);
  const Val channels = f.integer_argument(offsetof(Arguments, channels));
  const auto point_stride = f.integer_argument(offsetof(Arguments, point_stride));
  f.loop(f.number(0), channels, lanes, [&](Val next) {
    const Val offset = f.mul(f.min(next, f.sub(channels, f.number(lanes))), f.number(4));
    const Val source = f.add(offset, f.integer_argument(offsetof(Arguments, offset)));
    Val entry = f.pointer_argument(offsetof(Arguments, pixels));
    Val column = f.advance(f.pointer_argument(offsetof(Arguments, points)), offset);
    transform_both_ways(
        f, transform_pixels, down, across,
        [&] {
          const Val pixel = f.load(f.ir.getPtrTy(), entry);
          entry = f.advance(entry, f.integer_argument(offsetof(Arguments, table_stride)));
          return f.load(f.vector(DType::F32, lanes), f.advance(pixel, source));
        },
        [&](const Values& points) {
          Val place = column;
          for (Val point : points) {
            f.store(point, place);
            place = f.advance(place, f.mul(point_stride, f.number(std::ssize(across))));
          }
          column = f.advance(column, point_stride);
        });
  });
}

// Takes each vector of the points back, and hands `write` the results' row-major positions and the
// offset of that vector. Gives a vector for each position, which adds up to its absolute values.
template <typename Arguments>
Values transform_back(FunctionBuilder& f, const Matrix& down, const Matrix& across,
                      llvm::function_ref<void(int64_t, Val offset, Val result)> write) {
  llvm::Type* type = f.vector(DType::F32, f.target.lanes(DType::F32));
  const Val point_stride = f.integer_argument(offsetof(Arguments, point_stride));
  std::vector<Variable> magnitudes;
  for (size_t i = 0; i < down.size() * across.size(); ++i) magnitudes.push_back(f.zeroed(type));
  f.loop(f.number(0), f.integer_argument(offsetof(Arguments, bytes)), f.target.vector_bytes,
         [&](Val offset) {
           Val point = f.advance(f.pointer_argument(offsetof(Arguments, points)), offset);
           int64_t column = 0;
           transform_both_ways(
               f, transform_products, down, across,
               [&] { return f.load(type, std::exchange(point, f.advance(point, point_stride))); },
               [&](const Values& results) {
                 for (int64_t position = column++; Val result : results) {
                   write(position, offset, result);
                   const Variable& magnitude = magnitudes[position];
                   magnitude.set(f.ir.CreateFAdd(
                       magnitude.get(), f.ir.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, result)));
                   position += std::ssize(across);
                 }
               });
         });
  Values totals;
  for (const Variable& magnitude : magnitudes) totals.push_back(magnitude.get());
  return totals;
}

void generate_output(FunctionBuilder& f, const Shape& tile) {
  using Arguments = WinogradOutputArguments;
  const Val pixels = f.pointer_argument(offsetof(Arguments, pixels));
  const Values magnitudes = transform_back<Arguments>(
      f, winograd_transforms(tile[0]).output, winograd_transforms(tile[1]).output,
      [&](int64_t pixel, Val offset, Val result) {
        f.store(result, f.advance(f.advance(pixels, pixel * kWinogradPixelBytes), offset));
      });
  for (int64_t i = 0; i < numel(tile); ++i) {
    f.store(emit_sum_of_lanes(f, magnitudes[i]),
            f.advance(f.pointer_argument(offsetof(Arguments, magnitudes)), 4 * i));
  }
}

void generate_taps(FunctionBuilder& f, const Shape& tile) {
  using Arguments = WinogradTapsArguments;
  const auto add_to = [&](Val place, Val vector) {
    f.store(f.ir.CreateFAdd(f.load(vector->getType(), place), vector), place);
  };
  const Val taps = f.pointer_argument(offsetof(Arguments, taps));
  const Val stride = f.integer_argument(offsetof(Arguments, tap_stride));
  const Values magnitudes = transform_back<Arguments>(
      f, transposed(winograd_transforms(tile[0]).filter),
      transposed(winograd_transforms(tile[1]).filter), [&](int64_t tap, Val offset, Val result) {
        add_to(f.advance(taps, f.add(f.mul(stride, f.number(tap)), offset)), result);
      });
  for (int64_t tap = 0; tap < kWinogradTaps; ++tap) {
    add_to(
        f.advance(f.pointer_argument(offsetof(Arguments, magnitudes)), tap * f.target.vector_bytes),
        magnitudes[tap]);
  }
}

}  // namespace

Function<WinogradInputArguments> winograd_input_function(Jit& jit, const Shape& tile,
                                                         WinogradOperand operand) {
  return Function<WinogradInputArguments>(
      jit.request(text("winograd input ", Listed{tile}, static_cast<int>(operand)),
                  [tile, operand](FunctionBuilder& f) { generate_input(f, tile, operand); }));
}

Function<WinogradTapsArguments> winograd_taps_function(Jit& jit, const Shape& tile) {
  return Function<WinogradTapsArguments>(
      jit.request(text("winograd taps ", Listed{tile}),
                  [tile](FunctionBuilder& f) { generate_taps(f, tile); }));
}

Function<WinogradOutputArguments> winograd_output_function(Jit& jit, const Shape& tile) {
  return Function<WinogradOutputArguments>(
      jit.request(text("winograd output ", Listed{tile}),
                  [tile](FunctionBuilder& f) { generate_output(f, tile); }));
}

}  // namespace glow::cpu
