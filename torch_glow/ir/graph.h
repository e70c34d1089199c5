// The tensor IR: a list of pure nodes with one result each, every operand before its user.
// A tensor is a function of its index. Only inputs, outputs and Layout nodes speak of memory.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "torch_glow/ir/scalar_op.h"
#include "torch_glow/ir/types.h"

namespace glow {

using NodeId = int32_t;

// A front end's number for one of the user's operators. Only reports read it.
using Origin = int32_t;
inline constexpr Origin kNoOrigin = -1;

// What a backend may assume about an input's bytes from one call to the next.
enum class Binding : uint8_t {
  Activation,  // Nothing.
  Live,        // They seldom change, but may: what is derived from them is checked on each call.
  Frozen,      // They never change.
};

namespace op {

struct Input {
  int64_t index = 0;
  TensorType type;
  Strides strides;
  Binding binding = Binding::Activation;
  bool operator==(const Input&) const = default;
};

// A small table, in row-major order.
struct Constant {
  TensorType type;
  std::vector<std::byte> bytes;
  bool operator==(const Constant&) const = default;
};

// One value everywhere. Never of a half type.
struct Fill {
  TensorType type;
  Literal value;
  bool operator==(const Fill&) const = default;
};

// The I64 vector 0, 1, ..., count - 1.
struct Iota {
  int64_t count = 0;
  bool operator==(const Iota&) const = default;
};

// A primitive applied to operands of one shape. `dtype` is the result's.
struct Map {
  ScalarOp op = ScalarOp::Cast;
  DType dtype = DType::F32;
  bool operator==(const Map&) const = default;
};

// The same elements in row-major order, in another shape.
struct Reshape {
  Shape shape;
  bool operator==(const Reshape&) const = default;
};

// result[i] = source[j], where j[s] = start[s] + the sum of step * i[axis] over the terms whose
// `source` is s. This is every permutation, slice, broadcast, flip, diagonal and sliding window.
struct Reindex {
  struct Term {
    int64_t axis = 0, source = 0, step = 1;
    bool operator==(const Term&) const = default;
  };
  Shape shape;
  Shape start;
  std::vector<Term> terms;
  bool operator==(const Reindex&) const = default;
};

// Operands: the source and a 0-dim border value. Amounts are per axis, and not negative.
struct Pad {
  Shape before, after;
  bool operator==(const Pad&) const = default;
};

struct Concat {
  int64_t axis = 0;
  bool operator==(const Concat&) const = default;
};

// In `axes` of Gather and Scatter: this axis is addressed by the next index operand.
inline constexpr int64_t kIndexed = -1;

// Operands: the source, then one I64 tensor of the result's shape for each kIndexed in `axes`.
// result[i] = source[j], where j[s] = i[axes[s]], or the index operand at i, clamped into range.
struct Gather {
  Axes axes;
  bool operator==(const Gather&) const = default;
};

// Operands: the base, the updates, then index tensors of the updates' shape. The result is the base
// with each update, in row-major order, stored at the place that Gather would read, or combined
// with what is there by Add, Mul, Min or Max. Half types are combined in F32, and rounded once.
struct Scatter {
  Axes axes;
  std::optional<ScalarOp> combine;
  bool operator==(const Scatter&) const = default;
};

// Folds ascending `axes` with Add, Mul, Min or Max, in any order; they stay, with extent 1. An
// empty fold gives `identity`. A float sum's error does not grow with its length.
struct Reduce {
  ScalarOp combine = ScalarOp::Add;
  Axes axes;
  bool operator==(const Reduce&) const = default;
};

// The inclusive running fold along an axis, with Add, Mul, Min or Max. Floats accumulate in F64.
struct Scan {
  ScalarOp combine = ScalarOp::Add;
  int64_t axis = 0;
  // With Min or Max, the result is the I64 position of the last extreme so far, or of the last NaN.
  bool positions = false;
  // Otherwise the result's, if not the operand's. Elements are first cast to its compute type.
  std::optional<DType> dtype;
  bool operator==(const Scan&) const = default;
};

// The I64 positions of the first `count` elements of a stable sort along an axis. NaN is greatest.
struct ArgSort {
  int64_t axis = 0;
  int64_t count = 0;
  bool descending = false;
  bool operator==(const ArgSort&) const = default;
};

// Sums of the rows of a row-wise quantized table, in F32. Operands: the U8 table [rows, bytes], the
// I64 places [N] of the rows to add, the I64 start [bags] of each bag among those, and optional F32
// weights [N]. Starts rise from 0, and the last bag ends at N. Other starts, and places out of
// range, give any sums.
// A row is its codes, then a scale and a bias. The rows of a float table are just their elements.
struct BagSum {
  // Codes have 4 bits, the low half of a byte first, and the scale and the bias are F16 and not
  // F32.
  bool narrow = false;
  // An F32 scale or bias is rounded to F16, and before that clipped to its range.
  bool rounds = false, clips = false;
  DType dtype = DType::F32;  // The result's. An F64 table has F64 weights, sums and result.

  int64_t number_bytes() const { return narrow ? 2 : 4; }
  int64_t code_bytes(int64_t row_bytes) const { return row_bytes - 2 * number_bytes(); }
  int64_t width(int64_t row_bytes) const { return code_bytes(row_bytes) * (narrow ? 2 : 1); }
  bool operator==(const BagSum&) const = default;
};

// The contractions below take operands of float types that share one compute type, and sum and
// answer in that type. Operands have equal rank, and a batch axis of extent 1 broadcasts. A MatMul
// or a Conv also takes I8 as its second operand: beside floats, or beside U8, which gives exact
// sums in I32.

// [batch..., M, K] x [batch..., K, N] -> [batch..., M, N].
struct MatMul {
  bool operator==(const MatMul&) const = default;
};

// [N, G * C, spatial...] x [G, O, C, window...] -> [N, G * O, spatial...], padded with zeros. U8 is
// padded with a third, 0-dim operand.
struct Conv {
  Shape stride, dilation, pad_before, pad_after;
  // Set only by `use_winograd`, for the backends that ask for it: this many results along each axis
  // are made at once. Weights that are no longer 3x3 are already in Winograd's domain.
  Shape tile;
  bool operator==(const Conv&) const = default;
};

// The gradient of a Conv by its weights, from its input and the gradient of its result, which may
// lack the last positions: [N, G * C, spatial...] x [N, G * O, positions...] -> [G, O, C,
// window...]. Both are F32, or both F64.
struct WeightGradient {
  Conv conv;
  int64_t groups = 1;
  Shape window;
  bool operator==(const WeightGradient&) const = default;
};

// Operands: query [batch..., L, E], key [batch..., S, E], value [batch..., S, V] and an optional
// mask [batch..., L or 1, S] of the compute type: softmax(scale * query key^T + mask) value. Only
// the query has the whole batch shape for certain. When `causal`, row i sees keys 0 to i. A row
// whose scores are all -inf weighs every value with 0.
struct Attention {
  double scale = 1;
  bool causal = false;
  bool operator==(const Attention&) const = default;
};

enum class Cell : uint8_t { Tanh, Relu, Gru, Lstm };
constexpr int64_t gate_count(Cell cell) {
  return cell == Cell::Lstm ? 4 : cell == Cell::Gru ? 3 : 1;
}
constexpr int64_t state_count(Cell cell) { return cell == Cell::Lstm ? 2 : 1; }

// One layer in one direction, with PyTorch's cells and gate order. From the input's share of the
// gates [T, B, gates, H], the recurrent weights [gates, H out, H in] and bias [gates, H], and the
// first state [B, states, H] come all states [T, B, states, H], h before c. All are F32 or all F64,
// but weights may be BF16 beside F32, and a backend may then round h to BF16 to multiply them.
struct Recurrence {
  Cell cell = Cell::Lstm;
  bool operator==(const Recurrence&) const = default;
};

// The operand unchanged, held in memory with its axes in `order`, outermost first.
struct Layout {
  Axes order;
  bool operator==(const Layout&) const = default;
};

}  // namespace op

using Op = std::variant<op::Input, op::Constant, op::Fill, op::Iota, op::Map, op::Reshape,
                        op::Reindex, op::Pad, op::Concat, op::Gather, op::Scatter, op::Reduce,
                        op::Scan, op::ArgSort, op::BagSum, op::MatMul, op::Conv, op::WeightGradient,
                        op::Attention, op::Recurrence, op::Layout>;

struct Node {
  Op op;
  std::vector<NodeId> operands;
  TensorType type;
  Origin origin = kNoOrigin;  // Nodes that differ only in this are equal.

  template <typename Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&op);
  }
  template <typename... Kinds>
  bool is() const {
    return (std::holds_alternative<Kinds>(op) || ...);
  }
  bool is_map(ScalarOp which) const { return is<op::Map>() && as<op::Map>()->op == which; }
  bool is_view() const { return is<op::Reshape, op::Reindex>(); }
  bool operator==(const Node& other) const {
    return op == other.op && operands == other.operands && type == other.type;
  }
};

// Written to a buffer of the caller's, whose strides leave no gaps and no overlap.
struct Output {
  NodeId node = 0;
  Strides strides;
  bool operator==(const Output&) const = default;
};

struct Graph {
  std::vector<Node> nodes;
  std::vector<Output> outputs;
  // 0-dim Bools that are true for good input, such as indices in range. A run fails if one is
  // false.
  std::vector<NodeId> checks;

  const Node& operator[](NodeId id) const { return nodes[id]; }
  NodeId size() const { return static_cast<NodeId>(nodes.size()); }
  bool operator==(const Graph&) const = default;
};

// The value that leaves a fold with Add, Mul, Min or Max unchanged.
Literal identity(ScalarOp combine, DType dtype);

inline bool is_integer_product(const Node& node) {
  return node.is<op::MatMul, op::Conv>() && node.type.dtype == DType::I32;
}

// How many times each node is an operand, an output or a check.
std::vector<int> use_counts(const Graph& graph);

}  // namespace glow
