// The graph rewrites. Each gives a graph that computes the same outputs and checks.
#pragma once

#include <map>
#include <vector>

#include "torch_glow/ir/builder.h"

namespace glow {

// What the passes need to know of a backend.
struct PassOptions {
  // The width of a matmul's or a convolution's packed weights: one panel of output channels.
  int64_t panel_bytes = 64;
  bool winograd = false;
  // If given, remembers Winograd's tile (or none) by the weights' input index, so that all the
  // plans of a group share the packed copy that the first one chose.
  std::map<int64_t, Shape>* tiles = nullptr;
  // Operands stay plain strided tensors, thin products stay contractions, and reductions are split
  // for thousands of threads.
  bool for_gpu = false;
  // Whether integer products get their `run_bounds` as a last operand.
  bool bounds_runs = false;
  // Whether tiles multiply two BF16 numbers along the depth at once.
  bool bf16_pairs = false;
};

// Drops the nodes that no output or check depends on.
Graph remove_dead_nodes(Graph graph);

// Computes equal nodes once.
Graph merge_common_nodes(const Graph& graph, const PassOptions& options = {});

// Makes one check of those that depend on weights alone, to be computed with the constants.
Graph join_weight_checks(const Graph& graph, const PassOptions& options = {});

// Leaves no tensor without elements, but for outputs, which are then Fills with nothing behind
// them.
Graph remove_empty_tensors(const Graph& graph, const PassOptions& options = {});

// Computes only those rows of a matmul, and of all that leads to it, that something reads: the
// first token's, say, or the last one's.
Graph crop_unread(const Graph& graph, const PassOptions& options = {});

// Gathers a few elements before the pointwise work on them, so that its whole result need not be
// stored: the log-probabilities behind a loss, say.
Graph gather_first(const Graph& graph, const PassOptions& options = {});

// Keeps in F32 the rows of a matmul or a convolution that have just been rounded to a half type.
// Tiles broadcast their rows from memory, and would widen them again for each tap and each worker.
Graph widen_rows(const Graph& graph, const PassOptions& options = {});

// Lets a Scan, a Scatter or a BagSum read and write the narrow elements that casts around it would
// widen and round in kernels of their own.
Graph absorb_casts(const Graph& graph, const PassOptions& options = {});

// Moves a per-channel scale and shift that follow a convolution into its weights and bias. Does
// nothing where the convolution has another user or any of them is not a weight.
Graph fold_batch_norm(const Graph& graph, const PassOptions& options = {});

// Moves a per-channel scale of a large image, such as a squeeze-and-excitation's, into the weights
// of the 1x1 convolution that reads it.
Graph scale_weights(const Graph& graph, const PassOptions& options = {});

// Moves the weights of 3x3 convolutions into Winograd's domain, where that is estimated to be
// faster. NaNs, infinities and rounding errors then spread over a tile. The backend has to notice
// when that matters, and run the graph without this pass. Weight gradients, and convolutions whose
// weights are activations, are only given a tile: the backend transforms those as it goes.
Graph use_winograd(const Graph& graph, const PassOptions& options = {});

// Turns into products and sums the contractions that would leave register tiles mostly empty, or
// spend longer packing an operand than using it.
Graph expand_thin_products(const Graph& graph, const PassOptions& options = {});

// Turns into a matmul with a copy of the input's windows each WeightGradient that is of F64, or is
// for a GPU.
Graph expand_weight_gradients(const Graph& graph, const PassOptions& options = {});

// Lets vectors run across a short innermost axis and the next one, as in a group norm with its
// channels last: a reduction folds that axis last, and what is broadcast along it is stored so.
Graph widen_short_axes(const Graph& graph, const PassOptions& options = {});

// Gives a long reduction with few results partial results, for threads to share.
Graph split_reductions(const Graph& graph, const PassOptions& options = {});

// Stores once a tensor that a matmul reads through a reshape which strides cannot express, if it
// has other readers: the two products of a layer's gradient, say, or a product and an output.
Graph share_reshaped_copies(const Graph& graph, const PassOptions& options = {});

// Adds the Layout nodes after which each anchor can read its operands in place, weights are in
// panels, and each output is a computed node of its own that lies as the caller wants.
//   MatMul      [..., M, K] with K innermost, and [..., panels, K, panel]
//   Conv        channels innermost, and [G, panels, window..., C, panel], or for narrow groups
//               [window..., C, G, O]
//               In Winograd's domain the weights are [points..., panels, C, panel]
//               The weights of either stay in place if `is_packed_as_it_goes`, and a MatMul's
//               first operand may then have M innermost
//               For I8 weights beside U8, see integer_panels.h
//               If it `multiplies_pairs`, the weights' depth is made even, and each pair lies
//               innermost
//   WeightGradient  channels innermost in both
//   Attention   E innermost, either of the last two axes innermost twice, and S innermost
//   Recurrence  H innermost, but for the weights: [gates, panels, H in, panel]
//               BF16 weights are in pairs as above, or else widened
// For a GPU nothing is in panels: a convolution's weights are [G, O, window..., C], and the right
// operand of a MatMul has either of its last two axes innermost.

Graph assign_layouts(const Graph& graph, const PassOptions& options = {});

// Whether a convolution has one channel in and out for each of its groups, and several groups.
bool is_depthwise(const Shape& weights);
// Whether a convolution's groups are too narrow for a panel of this many channels, so that vectors
// run through the channels of all of them. It is depthwise, or has as many channels in as out,
// which fill vectors evenly.
bool has_narrow_groups(const Shape& weights, int64_t panel);

// Whether a matmul or a convolution with these operands multiplies pairs of BF16 numbers.
bool multiplies_pairs(const Node& product, const std::vector<Value>& operands,
                      const PassOptions& options);

// Runs the pipeline of these passes, removing dead nodes and verifying after each.
Graph optimize(Graph graph, const PassOptions& options);

}  // namespace glow
