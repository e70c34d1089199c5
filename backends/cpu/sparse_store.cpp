#include "backends/cpu/sparse_store.h"

#include <cstring>
#include <limits>

#include "backends/cpu/program.h"
#include "backends/cpu/steps/sparse_step.h"
#include "backends/cpu/steps/tiles.h"
#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/runtime/counters.h"
#include "torch_glow/runtime/pages.h"
#include "torch_glow/runtime/tasks.h"

namespace glow::cpu {
namespace {

// Shallower products are bound by their stores.
constexpr int64_t kLeastDepth = 16;
// The sparse step must be estimated to take at most this share of the dense one's time. On 19
// shapes at four sparsities on Zen 3, it was then faster in all cases but one, of 5 microseconds.
constexpr double kMostTime = 0.85;
// What one Zen 3 core reads in a cycle, from a plan's weights that fit the last cache or do not.
constexpr int64_t kCachedBytes = 24 << 20, kCacheRate = 24, kMemoryRate = 9;

// A packed constant that only products read, as one whole matrix.
struct Candidate {
  size_t constant = 0;
  SparseShape shape;
  std::vector<NodeId> operands;
  std::vector<int64_t> rows;  // Of each batch of each product.
  std::vector<int64_t> batches;
  std::shared_ptr<const SparseMatrix> matrix;
};

std::optional<SparseShape> matrix_of(const Target& target, const Graph& graph, const Node& node) {
  if (!node.is<op::MatMul, op::Conv>() || node.type.dtype != DType::F32) return std::nullopt;
  const Shape& weights = graph[node.operands[1]].type.shape;
  const bool is_conv = node.is<op::Conv>();
  const int64_t depth = is_conv ? weights[2] : weights.end()[-2];
  const int64_t columns = is_conv ? weights[1] : weights.back();
  if (depth < kLeastDepth || numel(weights) != depth * columns) return std::nullopt;
  return SparseShape(target, depth, columns);
}

std::vector<Candidate> candidates_of(const Target& target, const Folded& folded) {
  const Graph& graph = folded.main;
  std::vector<std::optional<Candidate>> found(folded.constants.size());
  std::vector<bool> stays_dense(found.size());
  for (const Node& node : graph.nodes) {
    for (size_t i = 0; i < node.operands.size() && !node.is_view(); ++i) {
      const auto* input = graph[base_of(graph, node.operands[i])].as<op::Input>();
      if (input == nullptr || input->index < folded.first_constant) continue;
      const auto constant = static_cast<size_t>(input->index - folded.first_constant);
      const auto shape = i == 1 ? matrix_of(target, graph, node) : std::nullopt;
      if (!shape) {
        stays_dense[constant] = true;
        continue;
      }
      std::optional<Candidate>& slot = found[constant];
      Candidate& candidate = slot ? *slot : slot.emplace(Candidate{constant, *shape});
      const int64_t all_rows = numel(node.type.shape) / shape->columns;
      candidate.operands.push_back(node.operands[1]);
      candidate.rows.push_back(node.is<op::Conv>() ? all_rows : node.type.shape.end()[-2]);
      candidate.batches.push_back(all_rows / candidate.rows.back());
    }
  }
  std::vector<Candidate> candidates;
  for (std::optional<Candidate>& candidate : found) {
    if (candidate && !stays_dense[candidate->constant]) candidates.push_back(std::move(*candidate));
  }
  return candidates;
}

bool is_zero(const op::Input& input, const void* data, int64_t position) {
  int64_t offset = 0;
  for (size_t axis = input.strides.size(); axis-- > 0; position /= input.type.shape[axis])
    offset += position % input.type.shape[axis] * input.strides[axis];
  const int64_t size = size_of(input.type.dtype);
  uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const std::byte*>(data) + offset * size, size);
  // A negative weight times a mask is -0.
  return (is_float(input.type.dtype) ? bits << (65 - 8 * size) : bits) == 0;
}

// From scattered samples, of which a dense tensor gives only the first few.
double density_of(const op::Input& input, const void* data) {
  constexpr int kFirstSamples = 32, kLeastFirstZeros = 4, kSamples = 512;
  uint64_t state = 0;
  int zeros = 0;
  for (int i = 0; i < kSamples; ++i) {
    if (i == kFirstSamples && zeros < kLeastFirstZeros) return 1;
    state = state * 6364136223846793005 + 1442695040888963407;
    const int64_t position = static_cast<int64_t>(state >> 16) % numel(input.type.shape);
    zeros += is_zero(input, data, position) ? 1 : 0;
  }
  return 1 - static_cast<double>(zeros) / kSamples;
}

// A matrix has no more weights than the sparsest tensor of its size that it is made from: the
// weight itself, or a mask.
int64_t guess_nonzeros(const Graph& dense, const SparseShape& shape, FrozenInputs frozen) {
  const int64_t size = shape.depth * shape.columns;
  double density = 1;
  for (const Node& node : dense.nodes) {
    const auto* input = node.as<op::Input>();
    if (input == nullptr || numel(input->type.shape) < size) continue;
    density = std::min(density, density_of(*input, frozen[input->index]));
  }
  return static_cast<int64_t>(density * static_cast<double>(size));
}

bool can_compute(const Graph& dense, FrozenInputs frozen) {
  return std::ranges::all_of(dense.nodes, [&](const Node& node) {
    const auto* input = node.as<op::Input>();
    return input == nullptr ||
           (input->binding == Binding::Frozen && input->index < std::ssize(frozen));
  });
}

const TensorType& type_of(const Graph& dense) { return dense[dense.outputs[0].node].type; }

bool is_faster(const Target& target, const Folded& folded, int64_t all_bytes,
               const Candidate& candidate, int64_t nonzeros) {
  const SparseShape& shape = candidate.shape;
  const int64_t rate = all_bytes > kCachedBytes ? kMemoryRate : kCacheRate;
  int64_t dense = 0, sparse = 0;
  for (size_t i = 0; i < candidate.rows.size(); ++i) {
    const int64_t rows = candidate.rows[i];
    dense +=
        candidate.batches[i] * product_cycles(target, DType::F32, rows, shape.columns, shape.depth);
    sparse += candidate.batches[i] * sparse_cycles(target, shape, nonzeros, rows);
  }
  dense = std::max(dense, type_of(folded.constants[candidate.constant]).bytes() / rate);
  return static_cast<double>(sparse) < kMostTime * static_cast<double>(dense);
}

Program float_program(Graph dense, Jit& jit) {
  if (const TensorType type = type_of(dense); type.dtype != DType::F32) {
    dense.nodes.push_back(
        {op::Map{ScalarOp::Cast, DType::F32}, {dense.outputs[0].node}, {DType::F32, type.shape}});
    Axes order = all_axes(type.rank());
    // No panel is as narrow as a pair, and `pack_sparse` wants the panel innermost.
    if (type.shape.back() == 2) std::swap(order.end()[-1], order.end()[-2]);
    dense.nodes.push_back({op::Layout{order}, {dense.size() - 1}, {DType::F32, type.shape}});
    dense.outputs[0] = {dense.size() - 1, dense_strides(type.shape, order)};
  }
  return {dense, node_strides(dense), std::numeric_limits<int64_t>::max(), {jit}};
}

// Each dense form lasts only while it is packed.
void pack(const Host& host, const Target& target, FrozenInputs frozen, const Folded& folded,
          const std::vector<Candidate*>& candidates) {
  Jit jit(target);
  std::vector<Program> programs;
  std::vector<std::shared_ptr<SparseMatrix>> matrices;
  for (Candidate* candidate : candidates) {
    programs.push_back(float_program(folded.constants[candidate->constant], jit));
    candidate->matrix =
        matrices.emplace_back(std::make_shared<SparseMatrix>(SparseMatrix{candidate->shape}));
  }
  jit.compile(host);

  ArenaPool arenas(host);
  std::vector<std::vector<std::byte>> packed(candidates.size());
  std::vector<int64_t> sizes(candidates.size());
  run_tasks(host, host.thread_count(), candidates.size(), [&](size_t i) {
    const auto dense =
        host.allocate(4 * numel(type_of(folded.constants[candidates[i]->constant]).shape));
    void* const output = dense.get();
    programs[i].run(host, arenas, {frozen, {}, {&output, 1}}, 1);
    packed[i] = pack_sparse(target, static_cast<const float*>(output), *matrices[i]);
    sizes[i] = std::ssize(packed[i]);
  });
  std::vector<std::shared_ptr<std::byte>> parts = allocate_together(host, sizes);
  run_tasks(host, host.thread_count(), candidates.size(), [&](size_t i) {
    std::ranges::copy(std::exchange(packed[i], {}), parts[i].get());
    matrices[i]->data = std::move(parts[i]);
  });
  counters.weights_prepared += std::ssize(candidates);
}

// The products still need an operand, which they do not read. The first input stands in.
void drop_constants(Folded& folded, const std::vector<bool>& dropped) {
  std::vector<int64_t> indices(dropped.size());
  std::vector<Graph> kept;
  for (size_t i = 0; i < dropped.size(); ++i) {
    if (dropped[i]) continue;
    indices[i] = folded.first_constant + std::ssize(kept);
    kept.push_back(std::move(folded.constants[i]));
  }
  folded.constants = std::move(kept);
  for (Node& node : folded.main.nodes) {
    auto* input = std::get_if<op::Input>(&node.op);
    if (input != nullptr && input->index >= folded.first_constant)
      input->index = indices[input->index - folded.first_constant];
  }
}

}  // namespace

SparseOperands SparseStore::take(const Host& host, const Target& target, FrozenInputs frozen,
                                 Folded& folded) {
  std::erase_if(known_, [](const Known& each) { return each.was_used && each.matrix.expired(); });
  if (frozen.empty() && known_.empty()) return {};
  int64_t all_bytes = 0;
  for (const Graph& dense : folded.constants) all_bytes += type_of(dense).bytes();
  const auto pays = [&](const Candidate& candidate, int64_t nonzeros) {
    return is_faster(target, folded, all_bytes, candidate, nonzeros);
  };
  const auto find = [&](const Candidate& candidate) {
    return std::ranges::find(known_, folded.constants[candidate.constant], &Known::graph);
  };

  std::vector<Candidate> candidates = candidates_of(target, folded);
  std::vector<Candidate*> wanted;
  for (Candidate& candidate : candidates) {
    const Graph& dense = folded.constants[candidate.constant];
    const auto known = find(candidate);
    if (known != known_.end()) candidate.matrix = known->matrix.lock();
    if (!candidate.matrix && can_compute(dense, frozen) &&
        pays(candidate, known != known_.end() ? known->nonzeros
                                              : guess_nonzeros(dense, candidate.shape, frozen))) {
      wanted.push_back(&candidate);
    }
  }
  if (!wanted.empty()) pack(host, target, frozen, folded, wanted);

  SparseOperands operands;
  std::vector<bool> dropped(folded.constants.size());
  for (const Candidate& candidate : candidates) {
    if (!candidate.matrix) continue;
    auto known = find(candidate);
    if (known == known_.end()) known = known_.insert(known, {folded.constants[candidate.constant]});
    known->nonzeros = candidate.matrix->nonzeros;
    known->matrix = candidate.matrix;
    if (!pays(candidate, known->nonzeros)) continue;
    dropped[candidate.constant] = known->was_used = true;
    for (NodeId operand : candidate.operands) operands[operand] = candidate.matrix;
  }
  if (!operands.empty()) drop_constants(folded, dropped);
  return operands;
}

}  // namespace glow::cpu
