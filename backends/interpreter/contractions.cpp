// Sums of products, all in double, which holds those of integers exactly.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/interpreter/nodes.h"
#include "backends/interpreter/primitives.h"

namespace glow::interpreter {
namespace {

using Reals = std::vector<double>;

Array rounded(const TensorType& type, const Reals& values) {
  Array out(type);
  for (int64_t i = 0; i < std::ssize(values); ++i) out.set(i, values[i]);
  return out;
}

double dot(const double* a, const double* b, int64_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

// c[rows, columns] += a[rows, depth] x b[depth, columns].
void add_product(const double* a, const double* b, double* c, int64_t rows, int64_t depth,
                 int64_t columns) {
  constexpr int64_t kStrip = 256;  // Columns at a time, so that the strip of `b` stays in cache.
  for (int64_t first = 0; first < columns; first += kStrip) {
    const int64_t end = std::min(first + kStrip, columns);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t k = 0; k < depth; ++k) {
        const double factor = a[i * depth + k];
        for (int64_t j = first; j < end; ++j) c[i * columns + j] += factor * b[k * columns + j];
      }
    }
  }
}

// The matrices in an operand's last two axes, one for each index of the result's batch axes.
class Matrices {
 public:
  Matrices(const Array& operand, const Shape& result)
      : rows(operand.shape().end()[-2]), columns(operand.shape().back()), values_(operand.reals()) {
    walk(Shape(result.begin(), result.end() - 2), broadcasting_strides(operand.shape()), 0,
         [&](int64_t, int64_t start) { starts_.push_back(values_.empty() ? 0 : start); });
  }

  int64_t count() const { return std::ssize(starts_); }
  const double* row(int64_t matrix, int64_t i) const {
    return values_.data() + starts_[matrix] + (rows == 1 ? 0 : i * columns);
  }

  int64_t rows, columns;

 private:
  Reals values_;
  std::vector<int64_t> starts_;
};

// A convolution's padded input as one matrix [channels * window, positions] for each image and
// group.
class Patches {
 public:
  Patches(const op::Conv& conv, const Array& input, const Array& outside, const Shape& kernel,
          const Shape& result)
      : shape_(kernel.begin() + 2, kernel.end()) {
    op::Pad border{{0, 0}, {0, 0}};
    TensorType padded = input.type();
    for (size_t i = 0; i < conv.stride.size(); ++i) {
      border.before.push_back(conv.pad_before[i]);
      border.after.push_back(conv.pad_after[i]);
      padded.shape[i + 2] += conv.pad_before[i] + conv.pad_after[i];
    }
    image_ = evaluate(border, padded, {input, outside}).reals();
    const Strides strides = contiguous_strides(padded.shape);
    depth = numel(shape_);
    steps_ = {strides[1]};
    for (size_t i = 0; i < conv.stride.size(); ++i)
      steps_.push_back(conv.dilation[i] * strides[i + 2]);
    for (size_t i = 0; i < conv.stride.size(); ++i) {
      shape_.push_back(result[i + 2]);
      steps_.push_back(conv.stride[i] * strides[i + 2]);
      positions *= result[i + 2];
    }
    matrix_.resize(depth * positions);
  }

  // It lasts until the next is asked for.
  const double* matrix(int64_t n) {
    walk(shape_, steps_, n * shape_[0] * steps_[0],
         [&](int64_t i, int64_t place) { matrix_[i] = image_[place]; });
    return matrix_.data();
  }

  int64_t depth = 0, positions = 1;

 private:
  Shape shape_;  // [channels, window..., positions...]
  Strides steps_;
  Reals image_, matrix_;
};

Array zero(DType dtype) { return rounded({dtype, {}}, {0}); }

// Turns scores into weights.
void softmax(Reals& scores) {
  double greatest = -INFINITY, sum = 0;
  for (double score : scores) greatest = primitive(ScalarOp::Max, greatest, score);
  if (greatest == -INFINITY) {
    std::ranges::fill(scores, 0);
    return;
  }
  for (double& score : scores) sum += score = std::exp(score - greatest);
  for (double& score : scores) score /= sum;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// One unit's next state. Each pointer steps by `width` from gate to gate, or from state to state.
void step_unit(op::Cell cell, const double* input, const double* recurrent, const double* state,
               double* next, int64_t width) {
  const auto gate = [&](int64_t g) { return input[g * width] + recurrent[g * width]; };
  switch (cell) {
    case op::Cell::Tanh: next[0] = std::tanh(gate(0)); break;
    case op::Cell::Relu: next[0] = primitive(ScalarOp::Max, gate(0), 0.0); break;
    case op::Cell::Gru: {
      const double fresh = std::tanh(input[2 * width] + sigmoid(gate(0)) * recurrent[2 * width]);
      next[0] = fresh + sigmoid(gate(1)) * (state[0] - fresh);
      break;
    }
    case op::Cell::Lstm:
      next[width] = sigmoid(gate(1)) * state[width] + sigmoid(gate(0)) * std::tanh(gate(2));
      next[0] = sigmoid(gate(3)) * std::tanh(next[width]);
      break;
  }
}

}  // namespace

Array evaluate(const op::MatMul&, const TensorType& type, const Operands& in) {
  const Matrices a(in[0], type.shape), b(in[1], type.shape);
  Reals out(numel(type.shape));
  for (int64_t n = 0; n < a.count(); ++n) {
    add_product(a.row(n, 0), b.row(n, 0), out.data() + n * a.rows * b.columns, a.rows, a.columns,
                b.columns);
  }
  return rounded(type, out);
}

Array evaluate(const op::Conv& conv, const TensorType& type, const Operands& in) {
  const Shape& kernel = in[1].shape();
  const int64_t groups = kernel[0], filters = kernel[1];
  Patches patches(conv, in[0], in.size() > 2 ? in[2] : zero(in[0].type().dtype), kernel,
                  type.shape);
  const Reals weights = in[1].reals();
  Reals out(numel(type.shape));
  for (int64_t n = 0; n < type.shape[0] * groups; ++n) {
    add_product(weights.data() + n % groups * filters * patches.depth, patches.matrix(n),
                out.data() + n * filters * patches.positions, filters, patches.depth,
                patches.positions);
  }
  return rounded(type, out);
}

Array evaluate(const op::WeightGradient& gradient, const TensorType& type, const Operands& in) {
  const int64_t groups = gradient.groups, filters = type.shape[1];
  Patches patches(gradient.conv, in[0], zero(type.dtype), type.shape, in[1].shape());
  const Reals results = in[1].reals();
  Reals out(numel(type.shape));
  for (int64_t n = 0; n < in[0].shape()[0] * groups; ++n) {
    const double* matrix = patches.matrix(n);
    for (int64_t filter = 0; filter < filters; ++filter) {
      for (int64_t k = 0; k < patches.depth; ++k) {
        out[(n % groups * filters + filter) * patches.depth + k] +=
            dot(results.data() + (n * filters + filter) * patches.positions,
                matrix + k * patches.positions, patches.positions);
      }
    }
  }
  return rounded(type, out);
}

Array evaluate(const op::Attention& attention, const TensorType& type, const Operands& in) {
  const Matrices query(in[0], type.shape), key(in[1], type.shape), value(in[2], type.shape);
  std::optional<Matrices> mask;
  if (in.size() > 3) mask.emplace(in[3], type.shape);
  Reals out(numel(type.shape)), scores;
  for (int64_t n = 0; n < query.count(); ++n) {
    for (int64_t i = 0; i < query.rows; ++i) {
      scores.resize(attention.causal ? std::min(i + 1, key.rows) : key.rows);
      for (int64_t j = 0; j < std::ssize(scores); ++j) {
        scores[j] = attention.scale * dot(query.row(n, i), key.row(n, j), key.columns);
        if (mask) scores[j] += mask->row(n, i)[j];
      }
      softmax(scores);
      add_product(scores.data(), value.row(n, 0), out.data() + (n * query.rows + i) * value.columns,
                  1, std::ssize(scores), value.columns);
    }
  }
  return rounded(type, out);
}

Array evaluate(const op::Recurrence& recurrence, const TensorType& type, const Operands& in) {
  const Reals inputs = in[0].reals(), weights = in[1].reals(), bias = in[2].reals();
  const Reals first = in[3].reals();
  const int64_t batch = type.shape[1], width = type.shape[3];
  const int64_t gates = std::ssize(bias), states = type.shape[2] * width;
  Reals out(numel(type.shape)), recurrent(gates);
  for (int64_t n = 0; n < type.shape[0] * batch; ++n) {
    const double* state = n < batch ? first.data() + n * states : out.data() + (n - batch) * states;
    for (int64_t g = 0; g < gates; ++g) {
      recurrent[g] = bias[g] + dot(&weights[g * width], state, width);
    }
    for (int64_t unit = 0; unit < width; ++unit) {
      step_unit(recurrence.cell, &inputs[n * gates + unit], &recurrent[unit], state + unit,
                &out[n * states + unit], width);
    }
  }
  return rounded(type, out);
}

}  // namespace glow::interpreter
