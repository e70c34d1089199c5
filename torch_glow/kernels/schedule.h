#pragma once

#include <optional>
#include <vector>

#include "torch_glow/ir/graph.h"
#include "torch_glow/kernels/body.h"
#include "torch_glow/kernels/info.h"

namespace glow {

struct Buffer {
  enum class Kind : uint8_t { Input, Output, Table, Temporary };
  Kind kind = Kind::Temporary;
  int64_t index = 0;  // Of the input, of the output, or of the node that is the table.
  int64_t bytes = 0;
};

// An address: what a body's slot stands for.
struct Place {
  int32_t buffer = 0;
  int64_t byte_offset = 0;
};

// A tensor in memory that an anchor reads or writes.
struct Access {
  int32_t slot = 0;
  TensorType type;
  // Packed weights may have none. Their slot is the start of the packed tensor.
  std::optional<Strides> strides;
  bool is_weight = false;
};

struct Kernel {
  KernelInfo info;
  // Without an anchor, the whole kernel. With a contraction, its epilogue, whose two outer loops
  // run through the rows and the columns of the result in `tile_order`. Otherwise empty.
  Body body;
  std::optional<Node> anchor;
  std::vector<Access> operands;
  std::optional<Access> result;  // For an anchor without an epilogue.
  std::vector<Place> slots;
  // This kernel and the one before may run at once. They are loops that only store parts of one
  // Concat, unless it `takes_lines`.
  bool joins_previous = false;
  // Set by a backend that hands this kernel its first operand bit by bit, as the one before makes
  // it.
  bool takes_lines = false;
  // It is one loop whose points may store where they load, so none may be computed twice.
  bool in_place = false;
};

struct Schedule {
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;
  std::vector<int32_t> checks;  // Buffers of one Bool each.
};

// The graph has been through `assign_layouts`, and `strides` are the `node_strides` that it had
// then.
Schedule make_schedule(const Graph& graph, const std::vector<Strides>& strides);

std::ostream& operator<<(std::ostream& out, const Schedule& schedule);

}  // namespace glow
