// A whole method under settings of its own, as `lower` makes it.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "fusion/script/pass.h"

namespace glow::fusion {

class Interpreted;

struct FusedGraph {
  std::shared_ptr<jit::Graph> graph;
  std::vector<Leftover> leftovers;
};

// A copy whose groups keep these settings; without settings it gets no new groups. `module`, if
// given, is the first input. Nothing else may change it, or the graph's tensor constants, but for
// the elements of the `live`.
FusedGraph fused_copy(jit::Graph& source, const std::optional<IValue>& module,
                      SharedSettings settings, std::span<const at::Tensor> live = {});

class Program {
 public:
  explicit Program(FusedGraph fused);
  ~Program();

  // Runs without recording gradients. The caller does not hold the GIL. A `dry` run of a graph that
  // is one group compiles it and packs its weights, and leaves the results' elements unset.
  IValue run(std::span<const IValue> inputs, bool dry) const;
  // The same, but if it fails, the inputs in the `written` places are as they were.
  IValue run_or_undo(std::span<const IValue> inputs, std::span<const int64_t> written) const;

 private:
  bool adopt_only_group(jit::Graph& graph);
  template <typename Call>
  IValue call_group(std::span<const IValue> inputs, Call call) const;

  // When the graph is one group, it is called directly, and these say which inputs it takes and
  // what is returned. The results number the inputs, and after them the group's outputs.
  std::shared_ptr<Group> group_;
  std::vector<size_t> group_inputs_, results_;
  bool returns_tuple_ = false;

  std::unique_ptr<Interpreted> code_;
};

}  // namespace glow::fusion
