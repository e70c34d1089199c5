#include "torch_glow/kernels/schedule.h"

#include <algorithm>
#include <map>
#include <ostream>

#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/kernels/grouping.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/kernels/loop_order.h"

namespace glow {
namespace {

// Where the stored nodes are.
struct Memory {
  std::vector<int32_t> buffer;
  const std::vector<Strides>& strides;
};

// Writes the body of one group. While it does, a slot is the node whose buffer is meant.
class BodyWriter {
 public:
  BodyWriter(const Graph& graph, const Grouping& grouping, const Memory& memory, int group)
      : graph_(graph),
        grouping_(grouping),
        memory_(memory),
        number_(group),
        group_(grouping.groups[group]) {}

  // `variables` gives each of the group's variables in terms of the builder's.
  Body write(const std::map<InstrId, Index>& variables) {
    for (const Loop& loop : group_.inner) step_ = step_ * loop.extent + variables.at(loop.variable);
    Coordinates at;
    InstrId next = 0;
    for (int64_t extent : graph_[group_.root].type.shape) {
      at.push_back(extent == 1 ? Index{} : variables.at(next++));
    }
    const InstrId result = value(group_.root, at, false);
    for (NodeId sibling : group_.siblings) value(sibling, at, false);
    if (group_.target != group_.root) {
      for (size_t axis = 0; axis < at.size(); ++axis) at[axis].offset += group_.target_start[axis];
      builder.store(group_.target, dot(at, memory_.strides[group_.target]), result);
    }
    return without_dead_instrs(builder.body);
  }

  // Those that the body computes, and does not load.
  std::vector<NodeId> computed_nodes() const {
    std::vector<NodeId> nodes;
    for (const auto& [key, value] : values_) {
      const NodeId id = std::get<0>(key);
      if (computes(id) && (nodes.empty() || nodes.back() != id)) nodes.push_back(id);
    }
    return nodes;
  }

  BodyBuilder builder;

 private:
  bool computes(NodeId id) const {
    return grouping_.stored_by[id] == Grouping::kInlined || grouping_.stored_by[id] == number_;
  }

  // `may_stray` is set behind a Pad or a Concat, where `at` may lie outside the node.
  InstrId value(NodeId id, const Coordinates& at, bool may_stray) {
    auto key = std::tuple(id, may_stray, at);
    if (const auto found = values_.find(key); found != values_.end()) return found->second;
    const int owner = grouping_.stored_by[id];
    InstrId result = kNoInstr;
    if (computes(id)) {
      result = compute(id, at, may_stray);
      if (owner == number_ && !may_stray) builder.store(id, dot(at, memory_.strides[id]), result);
    } else {
      const TensorType& type = graph_[id].type;
      result = builder.load(id, type.dtype, dot(at, memory_.strides[id]),
                            may_stray ? builder.within(at, type.shape) : kNoInstr);
    }
    return values_[std::move(key)] = result;
  }

  InstrId compute(NodeId id, const Coordinates& at, bool may_stray) {
    const Node& node = graph_[id];
    if (id == group_.anchor) return builder.sum(node.type.dtype);
    ensure(!is_anchor(node), "%", id, " is not in memory");
    if (const auto* fill = node.as<op::Fill>())
      return builder.literal(fill->value, node.type.dtype);
    if (node.is<op::Iota>()) return builder.position(at[0]);
    if (node.is<op::Pad, op::Concat>()) return choose(id, at);
    if (const auto* map = node.as<op::Map>()) {
      std::array operands{kNoInstr, kNoInstr, kNoInstr};
      for (size_t i = 0; i < node.operands.size(); ++i)
        operands[i] = value(node.operands[i], at, may_stray);
      return map->op == ScalarOp::Cast || map->op == ScalarOp::Bitcast
                 ? builder.convert(map->op, operands[0], map->dtype)
                 : builder.apply(map->op, operands[0], operands[1], operands[2]);
    }
    if (const auto* reduce = node.as<op::Reduce>()) {
      const InstrId element =
          value(node.operands[0], folded_coordinates(builder, graph_, node, at, step_), may_stray);
      return group_.inner.empty() ? element : builder.reduce(reduce->combine, element);
    }
    if (const auto* gather = node.as<op::Gather>()) {
      Coordinates source;
      size_t next = 1;
      for (int64_t axis : gather->axes) {
        const int64_t extent = graph_[node.operands[0]].type.shape[source.size()];
        source.push_back(
            axis != op::kIndexed
                ? at[axis]
                : builder.clamped(value(node.operands[next++], at, may_stray), extent));
      }
      return gathered(node.operands[0], source, may_stray);
    }
    return value(node.operands[0], operand_coordinates(builder, graph_, node, 0, at).value(),
                 may_stray);
  }

  // A Gather waits for the base of its source only. A view of that base, a Fill or an Iota may be
  // in memory as well, but not until a later kernel has run.
  InstrId gathered(NodeId id, Coordinates at, bool may_stray) {
    for (; graph_[id].is_view(); id = graph_[id].operands[0]) {
      at = operand_coordinates(builder, graph_, graph_[id], 0, at).value();
    }
    return graph_[id].is<op::Fill, op::Iota>() ? compute(id, at, may_stray)
                                               : value(id, at, may_stray);
  }

  // The first operand that `at` falls in.
  InstrId choose(NodeId id, const Coordinates& at) {
    const Node& node = graph_[id];
    InstrId result = kNoInstr;
    for (size_t i = node.operands.size(); i-- > 0;) {
      const auto source = operand_coordinates(builder, graph_, node, i, at);
      if (!source || !group_.reached_parts.contains({id, i})) continue;
      const InstrId part = value(node.operands[i], *source, true);
      const InstrId inside = builder.within(*source, graph_[node.operands[i]].type.shape);
      result = result == kNoInstr || inside == kNoInstr
                   ? part
                   : builder.apply(ScalarOp::Select, inside, part, result);
    }
    if (result != kNoInstr) return result;
    const InstrId unused = builder.literal({0}, compute_type(node.type.dtype));
    return builder.convert(ScalarOp::Cast, unused, node.type.dtype);
  }

  const Graph& graph_;
  const Grouping& grouping_;
  const Memory& memory_;
  int number_;
  const Group& group_;
  Index step_;
  std::map<std::tuple<NodeId, bool, Coordinates>, InstrId> values_;
};

class Scheduler {
 public:
  Scheduler(const Graph& graph, const std::vector<Strides>& strides)
      : graph_(graph),
        grouping_(group_nodes(graph, strides)),
        memory_{std::vector<int32_t>(graph.size(), -1), strides} {}

  Schedule run() {
    assign_buffers();
    for (int group = 0; group < std::ssize(grouping_.groups); ++group) add_kernel(group);
    for (NodeId check : graph_.checks) schedule_.checks.push_back(memory_.buffer[check]);
    return std::move(schedule_);
  }

 private:
  void assign_buffers() {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (grouping_.stored_by[id] == Grouping::kInlined) continue;
      const Node& node = graph_[id];
      Buffer buffer{Buffer::Kind::Temporary, 0, node.type.bytes()};
      if (const auto* input = node.as<op::Input>()) buffer = {Buffer::Kind::Input, input->index};
      if (node.is<op::Constant>()) buffer = {Buffer::Kind::Table, id, node.type.bytes()};
      memory_.buffer[id] = static_cast<int32_t>(schedule_.buffers.size());

      schedule_.buffers.push_back(buffer);
    }
    for (int64_t i = 0; i < std::ssize(graph_.outputs); ++i) {
      const auto& [node, strides] = graph_.outputs[i];
      const int32_t buffer = memory_.buffer[node];
      ensure(buffer < 0 || same_placement(graph_[node].type.shape, memory_.strides[node], strides),
             "output ", i, " is laid out otherwise than asked");
      if (buffer >= 0) schedule_.buffers[buffer] = {Buffer::Kind::Output, i};
    }
  }

  void add_kernel(int number) {
    const Group& group = grouping_.groups[number];
    Kernel& kernel = schedule_.kernels.emplace_back();
    std::vector<NodeId> computed{group.anchor};
    std::string name;
    if (group.anchor == kNoNode) {
      kernel.body = loop_nest(number, computed);
      name = kernel.body.inner.empty() ? "pointwise" : "reduction";
    } else {
      const Node& anchor = kernel.anchor.emplace(graph_[group.anchor]);
      name = to_string(anchor.op);
      for (NodeId operand : anchor.operands) {
        kernel.operands.push_back(access(kernel, operand));
        name += text(' ', graph_[operand].type);
      }
      if (has_epilogue(anchor)) {
        const Access& rows = kernel.operands[0];
        const int64_t depth_axis = tile_order(anchor).back();
        const auto is_innermost = [&](int64_t axis) {
          return rows.strides && (rows.type.shape[axis] == 1 || (*rows.strides)[axis] == 1);
        };
        ensure(
            is_innermost(depth_axis) || (anchor.is<op::MatMul>() && is_innermost(depth_axis - 1)),
            name, " cannot read its rows in place");
        kernel.body = epilogue(number, computed);
      } else {
        kernel.result = access(kernel, group.anchor);
      }
    }
    const int64_t points = trip_count(kernel.body.outer) * trip_count(kernel.body.inner);
    kernel.info = describe_work(graph_, computed, group.root, points);
    kernel.info.name = text(name, " -> ", graph_[group.root].type);
    if (checks_.contains(group.root)) kernel.info.method = "check";
    describe_memory(kernel, group.anchor, points);
    bind_slots(kernel);
    const auto is_plain = [](const Kernel& each) {
      return !each.anchor && each.body.stores.size() == 1;
    };
    kernel.joins_previous = number > 0 && grouping_.groups[number - 1].target == group.target &&
                            is_plain(kernel) && is_plain(schedule_.kernels[number - 1]);
  }

  // While the body's slots are still nodes. A load or a store reaches one element at each point.
  void describe_memory(Kernel& kernel, NodeId anchor, int64_t points) const {
    std::map<NodeId, int64_t> read, written;
    for (const Instr& instr : kernel.body.instrs) {
      if (instr.kind == Instr::Kind::Load) read[instr.slot] += points;
    }
    for (const Store& store : kernel.body.stores) written[store.slot] += points;
    if (kernel.anchor) {
      for (NodeId operand : kernel.anchor->operands)
        read[base_of(graph_, operand)] += elements_read(graph_, *kernel.anchor, operand);
      if (kernel.result) written[anchor] = numel(graph_[anchor].type.shape);
    }
    KernelInfo& info = kernel.info;
    for (const auto* nodes : {&read, &written}) {
      for (const auto& [id, elements] : *nodes) {
        const TensorType& type = graph_[id].type;
        info.bytes += std::min(elements * size_of(type.dtype), type.bytes());
        const int32_t buffer = memory_.buffer[id];
        (nodes == &read ? info.reads : info.writes).push_back(buffer);
        info.reads_input |= is_activation(graph_[id]);
        info.writes_output |=
            nodes == &written && schedule_.buffers[buffer].kind == Buffer::Kind::Output;
      }
    }
  }

  Access access(Kernel& kernel, NodeId id) const {
    const NodeId base = base_of(graph_, id);
    const auto view = as_strided(graph_, id, memory_.strides[base]);
    const TensorType& type = graph_[id].type;
    const auto* input = graph_[base].as<op::Input>();
    kernel.slots.push_back({memory_.buffer[base], view ? view->offset * size_of(type.dtype) : 0});
    return {static_cast<int32_t>(kernel.slots.size()) - 1, type,
            view ? std::optional(view->strides) : std::nullopt,
            input != nullptr && input->binding != Binding::Activation};
  }

  // A variable that is divided by a factor of its extent is split in two loops, until none is.
  Body loop_nest(int number, std::vector<NodeId>& computed) const {
    const Group& group = grouping_.groups[number];
    std::map<InstrId, Shape> factors;
    for (const auto* loops : {&group.outer, &group.inner}) {
      for (const Loop& loop : *loops) factors[loop.variable] = {loop.extent};
    }
    while (true) {
      BodyWriter writer(graph_, grouping_, memory_, number);
      std::map<InstrId, Index> variables;
      std::vector<std::pair<InstrId, size_t>> origins;
      const auto add_loops = [&](const std::vector<Loop>& from, std::vector<Loop>& to) {
        for (const Loop& loop : from) {
          const std::vector<Loop> parts = sweep(writer.builder, factors[loop.variable]).loops;
          variables[loop.variable] = flatten(parts);
          to.insert(to.end(), parts.begin(), parts.end());
          for (size_t i = 0; i < parts.size(); ++i) origins.emplace_back(loop.variable, i);
        }
      };
      add_loops(group.outer, writer.builder.body.outer);
      add_loops(group.inner, writer.builder.body.inner);
      Body body = writer.write(variables);
      const auto split = find_split(body);
      if (!split) {
        computed = writer.computed_nodes();
        return with_ordered_loops(std::move(body));
      }
      const auto [variable, part] = origins[split->variable];
      Shape& extents = factors[variable];
      extents[part] /= split->extent;
      extents.insert(extents.begin() + static_cast<int64_t>(part) + 1, split->extent);
    }
  }

  Body epilogue(int number, std::vector<NodeId>& computed) const {
    const Group& group = grouping_.groups[number];
    const Node& anchor = graph_[group.anchor];
    const int64_t columns = anchor.type.shape[tile_order(anchor).back()];
    BodyWriter writer(graph_, grouping_, memory_, number);
    BodyBuilder& builder = writer.builder;
    builder.body.outer = {builder.variable(numel(anchor.type.shape) / columns),
                          builder.variable(columns)};

    std::vector<Loop> digits = group.outer;
    std::ranges::sort(digits, std::greater<>(), [&](const Loop& loop) {
      return group.anchor_position.coefficient(loop.variable);
    });
    Shape extents;
    for (const Loop& loop : digits) extents.push_back(loop.extent);
    const Coordinates at = builder.unflatten(flatten(builder.body.outer), extents);
    std::map<InstrId, Index> variables;
    for (size_t i = 0; i < digits.size(); ++i) variables[digits[i].variable] = at[i];
    Body body = writer.write(variables);
    computed = writer.computed_nodes();
    return body;
  }

  // Gives each buffer a slot. An offset goes into the slot's address, so that kernels which differ
  // in no more than that are equal; but not beside a guarded load, which falls back on element 0.
  void bind_slots(Kernel& kernel) const {
    std::map<NodeId, std::pair<int32_t, int64_t>> slots;
    const auto is_guarded = [&](NodeId node) {
      return std::ranges::any_of(kernel.body.instrs, [&](const Instr& instr) {
        return instr.slot == node && instr.operands[0] != kNoInstr;
      });
    };
    Body bound = kernel.body;
    const auto bind = [&](int32_t& slot, Index& index) {
      const NodeId node = slot;
      if (!slots.contains(node)) {
        const int64_t offset = is_guarded(node) ? 0 : index.offset;
        slots[node] = {kernel.slots.size(), offset};
        kernel.slots.push_back({memory_.buffer[node], offset * size_of(graph_[node].type.dtype)});
      }
      slot = slots[node].first;
      index.offset -= slots[node].second;
    };
    for (Instr& instr : bound.instrs) {
      if (instr.kind == Instr::Kind::Load) bind(instr.slot, instr.index);
    }
    for (Store& store : bound.stores) bind(store.slot, store.index);
    kernel.body = std::move(bound);
  }

  const Graph& graph_;
  Grouping grouping_;
  Memory memory_;
  std::set<NodeId> checks_{graph_.checks.begin(), graph_.checks.end()};
  Schedule schedule_;
};

}  // namespace

Schedule make_schedule(const Graph& graph, const std::vector<Strides>& strides) {
  return Scheduler(graph, strides).run();
}

std::ostream& operator<<(std::ostream& out, const Schedule& schedule) {
  for (const Kernel& kernel : schedule.kernels) {
    out << "kernel " << kernel.info.name << "\nslots";
    for (const Place& place : kernel.slots) out << " b" << place.buffer << '+' << place.byte_offset;
    out << '\n' << kernel.body;
  }
  return out;
}

}  // namespace glow
