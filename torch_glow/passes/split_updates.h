#pragma once

#include <optional>
#include <span>
#include <vector>

#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/runtime/backend.h"

namespace glow {

// Copying so many elements out and back takes as long as the bookkeeping of one patch, 1 us.
constexpr int64_t kLeastSparedElements = 8192;

// An output that is the new value of a part of an input.
struct Patch {
  int64_t input = 0, output = 0;
  StridedView place;
  // An input that starts at the place, and is the only way in which the graph reads its memory.
  std::optional<int64_t> window;
};

// The copies of old elements that are a reason to split.
enum class Waste : uint8_t {
  Stored,  // Those into temporaries, which even an update in place would make.
  Any,
};

// Replaces each of these outputs that is mostly its input's old elements with outputs for the parts
// that change. The first of them takes its index, and the other outputs keep theirs. Windows are
// numbered after all the graph's inputs. The graph is left as it is if there are no patches.
std::vector<Patch> split_updates(Graph& graph, std::span<const Update> updates, Waste waste);

struct ChangedPart {
  Shape shape;
  StridedView place;
  std::optional<NodeId> scatter;  // If given, it stands only for the elements that this writes.
};

// For each update, parts of its input that cover all it changes; or none, if that may be most of
// it.
std::vector<std::vector<ChangedPart>> changed_parts(const Graph& graph,
                                                    std::span<const Update> updates);

}  // namespace glow
