// Replaces the supported parts of a TorchScript graph with glow::FusionGroup nodes.
#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "fusion/body.h"
#include "fusion/script/constants.h"
#include "fusion/script/nodes.h"
#include "torch_glow/report/report.h"
#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

class Group;

// Longer runs of nodes make several groups, since a few steps of planning take quadratic time.
inline constexpr int64_t kMostGroupNodes = 10'000;

struct FuseOptions {
  SharedSettings settings;
  bool pinned = false;  // The groups keep these settings, whatever the current ones are.
  bool frozen = false;  // Its tensor constants are a snapshot. Unless pinned, they are copied.
  Storages live;        // But for the constants in these, which anyone may write.
  int depth = 0;        // How many groups around this graph were split to get it.
  std::unordered_map<const jit::Node*, std::string> declined;  // Nodes to leave, and why.
  std::optional<std::vector<std::string>> kinds;  // If given, exactly these kinds are fused.
  // Values whose shapes keep changing. Nodes that see them get groups apart from the others.
  std::unordered_set<const jit::Value*> changing;
  Veto veto;  // For the groups of a cut.
};

// Returns the tensor operators that it left outside.
std::vector<Leftover> fuse(const std::shared_ptr<jit::Graph>& graph, const FuseOptions& options);

// Whether the pass would put this node into a group, if its neighbours allow.
bool is_node_supported(const jit::Node* node);

// What the pass tells a group through its node.
struct GroupContext {
  SharedSettings pinned;
  int depth = 0;
  Veto veto;
  std::shared_ptr<Group> shared;  // If given, it runs this node and others like it.
};
GroupContext context_of(const jit::Node* group);
void set_context(jit::Node* group, GroupContext context);

// Flags on a tensor constant in a group: no node of the graph writes it, and nothing at all does.
inline const Symbol kReadOnly = Symbol::attr("read_only");
inline const Symbol kFrozen = Symbol::attr("frozen");

}  // namespace glow::fusion
