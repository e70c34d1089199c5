#include "backends/cpu/guarded_runs.h"

#include <cstdlib>
#include <deque>

#include "torch_glow/kernels/layouts.h"
#include "torch_glow/passes/integer_panels.h"

namespace glow::cpu {

bool GuardedRuns::are_wanted() {
  const char* value = std::getenv("TORCH_GLOW_GUARD_PAGES");
  return value != nullptr && std::string_view(value) == "1";
}

GuardedRuns::GuardedRuns(const Graph& graph, const Schedule& schedule, const StepContext& context,
                         int64_t first_constant)
    : first_constant_(first_constant) {
  // Our own memory comes in whole cache lines, and integer tiles may read a run past its end.
  const int64_t slack = std::ranges::any_of(graph.nodes, is_integer_product) ? kRunDepth : 0;
  const auto own_room = [&](int64_t bytes) { return round_up(bytes + slack, 64); };
  auto next_input = graph.nodes.begin();
  for (const Buffer& buffer : schedule.buffers) {
    Region& region = regions_.emplace_back(Region{buffer.bytes});
    switch (buffer.kind) {
      case Buffer::Kind::Input: {
        next_input = std::find_if(next_input, graph.nodes.end(), std::mem_fn(&Node::is<op::Input>));
        const Footprint footprint = footprint_of(*next_input++->as<op::Input>());
        const int64_t room =
            buffer.index < first_constant ? footprint.bytes : own_room(footprint.bytes);
        region = {room, buffer.index, -footprint.before, footprint.bytes};
        break;
      }
      case Buffer::Kind::Output:
        region.room = graph[graph.outputs[buffer.index].node].type.bytes();
        break;
      case Buffer::Kind::Table:
        region.table = graph[static_cast<NodeId>(buffer.index)].as<op::Constant>()->bytes;
        break;
      case Buffer::Kind::Temporary: region.room = own_room(buffer.bytes); break;
    }
  }
  // A sparse product's second operand only stands in for its weights.
  for (const Kernel& kernel : schedule.kernels) {
    if (context.sparse_weights(kernel)) regions_[kernel.slots[kernel.operands[1].slot].buffer] = {};
  }
}

void GuardedRuns::add(const Step& step, std::span<const Kernel> kernels, int most_workers) {
  std::vector<Place>& places = entries_.emplace_back(Entry{&step, {}, most_workers}).places;
  for (const Kernel& kernel : kernels) std::ranges::copy(kernel.slots, std::back_inserter(places));
}

void GuardedRuns::run(std::span<const void* const> inputs, std::span<const void* const> constants,
                      int workers) const {
  std::vector<const void*> sources;
  for (const Region& region : regions_) {
    sources.push_back(region.input < 0                 ? region.table.data()
                      : region.input < first_constant_ ? inputs[region.input]
                                                       : constants[region.input - first_constant_]);
  }
  for (const auto edge : {GuardedBlocks::Edge::Start, GuardedBlocks::Edge::End})
    run_at(edge, sources, workers);
}

void GuardedRuns::run_at(GuardedBlocks::Edge edge, std::span<const void* const> sources,
                         int workers) const {
  std::deque<GuardedBlocks> copies;
  for (const Region& region : regions_) {
    const auto* source = static_cast<const std::byte*>(sources[copies.size()]);
    std::copy_n(source + region.first_byte, region.bytes + std::ssize(region.table),
                copies.emplace_back(region.room, 1, edge).first());
  }
  std::atomic<bool> spoiled = false;
  for (const auto& [step, places, most_workers] : entries_) {
    std::vector<std::byte*> slots;
    slots.reserve(places.size());
    for (const auto& [buffer, offset] : places)
      slots.push_back(copies[buffer].first() - regions_[buffer].first_byte + offset);
    const int shares = std::min(workers, most_workers);
    const GuardedBlocks scratch(round_up(step->scratch_bytes, 64), shares, edge);
    for (int64_t phase = 0; phase < step->phases; ++phase) {
      for (int share = 0; share < shares && !spoiled; ++share) {
        step->run({share, shares, phase, slots.data(), scratch.first() + share * scratch.stride(),
                   &spoiled, scratch.stride()});
      }
    }
  }
}

}  // namespace glow::cpu
