#include "torch_glow/kernels/in_place.h"

#include <algorithm>
#include <map>

namespace glow {
namespace {

// Whether the kernel is one loop, in which each point loads of the input only the element that it
// stores to the output.
bool replaces_elementwise(const Kernel& kernel, int32_t input, int32_t output) {
  const Body& body = kernel.body;
  const auto is_target = [&](const Store& each) {
    return kernel.slots[each.slot].buffer == output;
  };
  if (body.outer.size() > 1 || !body.inner.empty() ||
      std::ranges::count_if(body.stores, is_target) != 1) {
    return false;
  }
  const Store& store = *std::ranges::find_if(body.stores, is_target);
  return std::ranges::all_of(body.instrs, [&](const Instr& instr) {
    if (instr.kind != Instr::Kind::Load || kernel.slots[instr.slot].buffer != input) return true;
    return instr.index == store.index && instr.dtype == body[store.value].dtype &&
           kernel.slots[instr.slot].byte_offset == kernel.slots[store.slot].byte_offset;
  });
}

}  // namespace

std::vector<int64_t> update_in_place(Schedule& schedule, std::span<const Update> updates) {
  const auto is_anchored = [](const Kernel& kernel) { return kernel.anchor.has_value(); };
  if (updates.empty() || !schedule.checks.empty() ||
      std::ranges::any_of(schedule.kernels, is_anchored)) {
    return {};
  }
  std::map<std::pair<Buffer::Kind, int64_t>, int32_t> buffers;
  for (int32_t i = 0; i < std::ssize(schedule.buffers); ++i)
    buffers[{schedule.buffers[i].kind, schedule.buffers[i].index}] = i;
  std::vector<std::vector<size_t>> writers(schedule.buffers.size());
  std::vector<size_t> last_user(schedule.buffers.size());
  for (size_t i = 0; i < schedule.kernels.size(); ++i) {
    const Kernel& kernel = schedule.kernels[i];
    for (const Place& place : kernel.slots) last_user[place.buffer] = i;
    for (const Store& store : kernel.body.stores)
      writers[kernel.slots[store.slot].buffer].push_back(i);
  }

  std::vector<int64_t> outputs;
  for (const Update& update : updates) {
    const auto output = buffers.find({Buffer::Kind::Output, update.output});
    if (output == buffers.end() || writers[output->second].size() != 1) continue;
    const size_t writer = writers[output->second][0];
    const auto input = buffers.find({Buffer::Kind::Input, update.input});
    if (input != buffers.end() && last_user[input->second] >= writer) {
      Kernel& kernel = schedule.kernels[writer];
      if (last_user[input->second] > writer ||
          !replaces_elementwise(kernel, input->second, output->second)) {
        continue;
      }
      kernel.in_place = true;
    }
    outputs.push_back(update.output);
  }
  return outputs;
}

}  // namespace glow
