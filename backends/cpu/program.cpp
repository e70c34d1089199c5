#include "backends/cpu/program.h"

#include <array>
#include <chrono>

#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/runtime/memory_plan.h"

namespace glow::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Work that pays for one more worker in a step, and for starting a team at all.
constexpr int64_t kCyclesPerWorker = 2500, kCyclesPerTeam = 30000;
constexpr int64_t kMostWorkers = 1024;
// An arena up to this size is on the stack.
constexpr int64_t kStackArenaBytes = 16 << 10;

}  // namespace

struct Program::Call {
  const Program& program;
  const Host& host;
  const Pointers& pointers;
  std::byte* arena;
  mutable std::atomic<bool> spoiled = false;
  // When each step began, and the last ended; empty unless times are dumped.
  mutable std::vector<Clock::time_point> times;
};

Program::Program(const Graph& graph, int64_t first_constant, const StepContext& context)
    : timed_(should_dump("times") && context.history != nullptr) {
  const Schedule schedule = make_schedule(graph);
  if (should_dump("kernels")) dump("kernels", text(schedule));
  const MemoryPlan memory = plan_memory(schedule);
  shared_bytes_ = memory.bytes;

  std::vector<Slot> buffers;
  for (const Buffer& buffer : schedule.buffers) {
    using enum Slot::Space;
    switch (buffer.kind) {
      case Buffer::Kind::Input:
        buffers.push_back(buffer.index < first_constant
                              ? Slot{Input, buffer.index}
                              : Slot{Constant, buffer.index - first_constant});
        break;
      case Buffer::Kind::Output: buffers.push_back({Output, buffer.index}); break;
      case Buffer::Kind::Table:
        buffers.push_back({Table, std::ssize(tables_)});
        tables_.push_back(graph[static_cast<NodeId>(buffer.index)].as<op::Constant>()->bytes);
        break;
      case Buffer::Kind::Temporary:
        buffers.push_back({Arena, 0, memory.offsets[buffers.size()]});
        break;
    }
  }
  for (int32_t check : schedule.checks) checks_.push_back(buffers[check]);

  int64_t shared_cycles = 0, scratch_bytes = 0;
  for (const Kernel& kernel : schedule.kernels) {
    Entry& entry = entries_.emplace_back(Entry{kernel.name, make_step(kernel, context)});
    for (const Place& place : kernel.slots)
      entry.slots.emplace_back(buffers[place.buffer]).byte_offset += place.byte_offset;
    entry.most_workers = static_cast<int>(
        entry.step->needs_barriers
            ? kMostWorkers
            : std::clamp<int64_t>(entry.step->cycles / kCyclesPerWorker, 1, kMostWorkers));
    if (entry.most_workers > 1) shared_cycles += entry.step->cycles;
    most_workers_ = std::max(most_workers_, entry.most_workers);
    slot_bytes_ = std::max(slot_bytes_, round_up(8 * std::ssize(entry.slots), 64));
    scratch_bytes = std::max(scratch_bytes, round_up(entry.step->scratch_bytes, 64));
  }
  worker_bytes_ = slot_bytes_ + scratch_bytes;
  if (shared_cycles < kCyclesPerTeam) most_workers_ = 1;
}

Program::Outcome Program::run(const Host& host, ArenaPool& arenas, const Pointers& pointers,
                              int threads) const {
  const int workers = std::min(threads, most_workers_);
  const int64_t bytes = shared_bytes_ + workers * worker_bytes_;
  alignas(64) std::array<std::byte, kStackArenaBytes> stack;
  ArenaPool::Arena lent = bytes > kStackArenaBytes ? arenas.take(bytes) : ArenaPool::Arena{};
  Call call{*this, host, pointers, lent.memory ? lent.memory.get() : stack.data()};
  if (workers == 1) {
    run_steps(call, 0, 1);
  } else {
    host.run_team(
        workers,
        [](void* context, int rank, int size) {
          const Call& running = *static_cast<const Call*>(context);
          running.program.run_steps(running, rank, size);
        },
        &call);
  }
  if (timed_) dump_times(call);
  const bool held = std::ranges::all_of(
      checks_, [&](const Slot& check) { return *resolve(call, check) != std::byte{0}; });
  if (lent.memory) arenas.give_back(std::move(lent));
  return call.spoiled ? Outcome::Spoiled : held ? Outcome::Done : Outcome::CheckFailed;
}

std::byte* Program::resolve(const Call& call, const Slot& slot) const {
  const void* start = call.arena;
  switch (slot.space) {
    case Slot::Space::Input: start = call.pointers.inputs[slot.index]; break;
    case Slot::Space::Constant: start = call.pointers.constants[slot.index]; break;
    case Slot::Space::Output: start = call.pointers.outputs[slot.index]; break;
    case Slot::Space::Table: start = tables_[slot.index].data(); break;
    case Slot::Space::Arena: break;
  }
  return static_cast<std::byte*>(const_cast<void*>(start)) + slot.byte_offset;
}

void Program::run_steps(const Call& call, int rank, int size) const {
  std::byte* own = call.arena + shared_bytes_ + rank * worker_bytes_;
  auto* slots = reinterpret_cast<std::byte**>(own);
  int previous = 0;
  for (const Entry& entry : entries_) {
    const int workers = std::min(size, entry.most_workers);
    // Worker 0 runs a series of small steps without waiting for the others.
    if (previous > 0 && std::max(previous, workers) > 1) call.host.barrier();
    if (timed_ && rank == 0) call.times.push_back(Clock::now());
    previous = workers;
    if (rank >= workers) continue;
    for (size_t i = 0; i < entry.slots.size(); ++i) slots[i] = resolve(call, entry.slots[i]);
    entry.step->run({&call.host, rank, workers, slots, own + slot_bytes_, &call.spoiled});
  }
}

void Program::dump_times(const Call& call) const {
  call.times.push_back(Clock::now());
  std::string table;
  for (size_t i = 0; i < entries_.size(); ++i) {
    const std::chrono::duration<double, std::micro> time = call.times[i + 1] - call.times[i];
    table += text(time.count(), " us for about ", entries_[i].step->cycles,
                  " cycles: ", entries_[i].name, '\n');
  }
  dump("times", table);
}

std::vector<std::string> Program::kernels() const {
  std::vector<std::string> names;
  for (const Entry& entry : entries_) names.push_back(entry.name);
  return names;
}

}  // namespace glow::cpu
