#include "torch_glow/runtime/in_place.h"

#include <algorithm>
#include <iterator>
#include <map>

#include "torch_glow/kernels/grouping.h"
#include "torch_glow/kernels/layouts.h"

namespace glow {
namespace {

// Whether each point of the kernel's loops loads of the input only the element that it stores to
// the output.
bool replaces_elementwise(const Kernel& kernel, int32_t input, int32_t output) {
  const Body& body = kernel.body;
  const auto is_target = [&](const Store& each) {
    return kernel.slots[each.slot].buffer == output;
  };
  if (kernel.anchor || !body.inner.empty() || std::ranges::count_if(body.stores, is_target) != 1)
    return false;
  const Store& store = *std::ranges::find_if(body.stores, is_target);
  return std::ranges::all_of(body.instrs, [&](const Instr& instr) {
    if (instr.kind != Instr::Kind::Load || kernel.slots[instr.slot].buffer != input) return true;
    return instr.index == store.index && instr.dtype == body[store.value].dtype &&
           kernel.slots[instr.slot].byte_offset == kernel.slots[store.slot].byte_offset;
  });
}

// Whether all that it does is to copy elements of the input to the same places in the output.
bool keeps(const Kernel& kernel, int32_t input, int32_t output) {
  return is_plain_copy(kernel) && kernel.slots[0].buffer == input &&
         replaces_elementwise(kernel, input, output);
}

// Whether it is a Scatter that reads the input as its base, and in no other way.
bool scatters_into(const Kernel& kernel, int32_t input) {
  return kernel.anchor && kernel.anchor->is<op::Scatter>() && kernel.slots[0].buffer == input &&
         kernel.slots[0].byte_offset == 0 &&
         std::ranges::count(kernel.slots, input, &Place::buffer) == 1 &&
         same_placement(kernel.anchor->type.shape, kernel.operands[0].strides.value(),
                        kernel.result.value().strides.value());
}

std::vector<int32_t> stored_buffers(const Kernel& kernel) {
  std::vector<int32_t> buffers;
  for (const Store& store : kernel.body.stores) buffers.push_back(kernel.slots[store.slot].buffer);
  if (kernel.result) buffers.push_back(kernel.slots[kernel.result->slot].buffer);
  return buffers;
}

// Returns how many kernels then run before all checks are known. Contractions keep their places,
// since a backend may have linked them to their neighbours.
size_t move_checks_first(Schedule& schedule) {
  std::vector<Kernel>& kernels = schedule.kernels;
  std::vector<bool> wanted(schedule.buffers.size()), early(kernels.size());
  for (int32_t check : schedule.checks) wanted[check] = true;
  size_t end = 0;
  bool movable = true;
  for (size_t i = kernels.size(); i-- > 0;) {
    early[i] = std::ranges::any_of(stored_buffers(kernels[i]),
                                   [&](int32_t buffer) -> bool { return wanted[buffer]; });
    if (!early[i]) continue;
    for (const Place& place : kernels[i].slots) wanted[place.buffer] = true;
    end = std::max(end, i + 1);
    movable &= !kernels[i].anchor || !has_epilogue(*kernels[i].anchor);
  }
  if (!movable) return end;
  std::vector<Kernel> first, rest;
  for (size_t i = 0; i < kernels.size(); ++i) {
    if (i > 0 && early[i] != early[i - 1]) kernels[i].joins_previous = false;
    (early[i] ? first : rest).push_back(std::move(kernels[i]));
  }
  end = first.size();
  kernels = std::move(first);
  std::ranges::move(rest, std::back_inserter(kernels));
  return end;
}

// The kernels that touch a buffer, and those of them that store to it, in the order of the run.
struct Users {
  std::vector<size_t> all, writers;
};

// Marks the kernels if the output can have the input's memory.
bool share_memory(std::vector<Kernel>& kernels, int32_t input, const std::vector<size_t>& readers,
                  int32_t output, std::vector<size_t> writers, size_t checking) {
  const auto is_keeper = [&](size_t i) { return keeps(kernels[i], input, output); };
  std::vector<size_t> marked;
  std::ranges::copy_if(writers, std::back_inserter(marked), is_keeper);
  std::erase_if(writers, is_keeper);
  if (!marked.empty() && marked[0] < checking) return false;
  size_t first_change = writers.empty() ? kernels.size() : writers[0];
  while (first_change < kernels.size() && kernels[first_change].joins_previous) --first_change;
  if (first_change < checking) return false;
  for (const size_t i : readers) {
    if (i < first_change || is_keeper(i)) continue;
    const Kernel& kernel = kernels[i];
    const bool is_one_loop = kernel.body.outer.size() <= 1;
    if (writers != std::vector{i} ||
        !(scatters_into(kernel, input) ||
          (is_one_loop && replaces_elementwise(kernel, input, output))))
      return false;
    marked.push_back(i);
  }
  for (const size_t i : marked) kernels[i].in_place = true;
  return true;
}

}  // namespace

bool is_plain_copy(const Kernel& kernel) {
  const Body& body = kernel.body;
  return !kernel.anchor && kernel.slots.size() == 2 && body.stores.size() == 1 &&
         body[body.stores[0].value].kind == Instr::Kind::Load;
}

std::vector<int64_t> update_in_place(Schedule& schedule, std::span<const Update> updates) {
  const auto may_start_again = [](const Kernel& kernel) {
    const auto* conv = kernel.anchor ? kernel.anchor->as<op::Conv>() : nullptr;
    return conv != nullptr && !conv->tile.empty();
  };
  if (updates.empty() || std::ranges::any_of(schedule.kernels, may_start_again)) return {};
  const size_t checking = move_checks_first(schedule);
  std::map<std::pair<Buffer::Kind, int64_t>, int32_t> buffers;
  for (int32_t i = 0; i < std::ssize(schedule.buffers); ++i)
    buffers[{schedule.buffers[i].kind, schedule.buffers[i].index}] = i;
  std::map<int32_t, Users> users;
  for (size_t i = 0; i < schedule.kernels.size(); ++i) {
    for (const Place& place : schedule.kernels[i].slots) users[place.buffer].all.push_back(i);
    for (int32_t buffer : stored_buffers(schedule.kernels[i])) users[buffer].writers.push_back(i);
  }

  std::vector<int64_t> outputs;
  for (const Update& update : updates) {
    const auto output = buffers.find({Buffer::Kind::Output, update.output});
    if (output == buffers.end()) continue;
    const auto found = buffers.find({Buffer::Kind::Input, update.input});
    const int32_t input = found == buffers.end() ? -1 : found->second;
    if (share_memory(schedule.kernels, input, users[input].all, output->second,
                     users[output->second].writers, checking)) {
      outputs.push_back(update.output);
    }
  }
  return outputs;
}

}  // namespace glow
