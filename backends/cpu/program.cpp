#include "backends/cpu/program.h"

#include <array>
#include <chrono>
#include <functional>

#include "backends/cpu/crowding.h"
#include "backends/cpu/relay.h"
#include "backends/cpu/steps/chain_step.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/kernels/index_checks.h"
#include "torch_glow/runtime/in_place.h"
#include "torch_glow/runtime/memory_plan.h"

namespace glow::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Work that pays for one more worker in a step, and for starting a team at all.
constexpr int64_t kCyclesPerWorker = 2500, kCyclesPerTeam = 30000;
constexpr int64_t kMostWorkers = 1024;
// Up to this size, a share finds its scratch memory in the same place in every step.
constexpr int64_t kMostCommonScratch = 4 << 20;
// An arena up to this size is on the stack.
constexpr int64_t kStackArenaBytes = 16 << 10;

}  // namespace

struct Program::Call {
  const Program& program;
  const Pointers& pointers;
  std::byte* arena;
  int workers;
  KernelWatcher* watcher;
  std::span<Relay::Counter> counters;
  mutable std::atomic<bool> spoiled = false, failed = false, strayed = false;
  mutable std::exception_ptr failure;  // The first that a step threw. It also spoils the call.
  // How long the caller worked in its team, and `Relay::help_received`.
  mutable Clock::duration worked{};
  mutable double help = 0;
};

Program::Program(Graph graph, const std::vector<Strides>& strides, int64_t first_constant,
                 const StepContext& context, std::span<const Update> updates) {
  // A write in place has to wait for every check.
  const std::vector<Node> checking =
      updates.empty() ? drop_index_checks(graph) : std::vector<Node>{};
  Schedule schedule = make_schedule(graph, strides);
  link_chains(schedule, context);
  outputs_in_place_ = update_in_place(schedule, updates);
  for (Kernel& kernel : schedule.kernels) {
    if (!context.sparse_weights(kernel)) continue;
    kernel.info.name.insert(0, "sparse ");
    kernel.info.method.insert(0, "sparse ");
  }
  if (should_dump("kernels")) dump("kernels", text(schedule));
  const MemoryPlan memory = plan_memory(schedule);
  shared_bytes_ = memory.bytes;
  if (GuardedRuns::are_wanted())
    guarded_ = std::make_unique<GuardedRuns>(graph, schedule, context, first_constant);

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

  int64_t shared_cycles = 0;
  for (auto first = schedule.kernels.begin(); first != schedule.kernels.end();) {
    const auto end =
        std::find_if_not(first + 1, schedule.kernels.end(), std::mem_fn(&Kernel::joins_previous));
    const std::span<const Kernel> kernels(first, end);
    Entry& entry = entries_.emplace_back(Entry{make_step(kernels, context)});
    entry.checks_indices = std::ranges::count(checking, first->anchor) > 0;
    first->info.estimated_cycles = entry.step->cycles;
    for (; first != end; ++first) {
      kernels_.emplace_back(std::move(first->info)).joins_previous = !entry.slots.empty();
      for (const Place& place : first->slots)
        entry.slots.emplace_back(buffers[place.buffer]).byte_offset += place.byte_offset;
    }
    entry.awaits_checks =
        !checks_.empty() && std::ranges::any_of(entry.slots, [&](const Slot& slot) {
          return slot.space == Slot::Space::Output &&
                 std::ranges::count(outputs_in_place_, slot.index) > 0;
        });
    entry.most_workers = static_cast<int>(
        std::clamp<int64_t>(entry.step->cycles / entry.step->phases / kCyclesPerWorker, 1,
                            std::min(kMostWorkers, entry.step->most_shares)));
    if (guarded_) guarded_->add(*entry.step, kernels, entry.most_workers);
    if (entry.most_workers > 1) shared_cycles += entry.step->cycles;
    most_workers_ = std::max(most_workers_, entry.most_workers);
    slot_bytes_ = std::max(slot_bytes_, round_up(8 * std::ssize(entry.slots), 64));
    if (entry.step->scratch_bytes <= kMostCommonScratch) {
      scratch_bytes_ = std::max(scratch_bytes_, round_up(entry.step->scratch_bytes, 64));
    } else {
      large_.push_back(entries_.size() - 1);
    }
  }
  if (shared_cycles < kCyclesPerTeam) most_workers_ = 1;
}

Program::Outcome Program::run(const Host& host, ArenaPool& arenas, const Pointers& pointers,
                              int threads, KernelWatcher* watcher) const {
  const int workers = std::min(threads, most_workers_);
  if (guarded_) guarded_->run(pointers.inputs, pointers.constants, workers);
  int64_t scratch = workers * scratch_bytes_;
  for (size_t i : large_)
    scratch = std::max(scratch, std::min(workers, entries_[i].most_workers) *
                                    round_up(entries_[i].step->scratch_bytes, 64));
  const int64_t counters_start = shared_bytes_ + workers * slot_bytes_ + scratch;
  const int64_t bytes =
      counters_start + (workers + 1) * static_cast<int64_t>(sizeof(Relay::Counter));
  alignas(64) std::array<std::byte, kStackArenaBytes> stack;
  ArenaPool::Arena lent = bytes > kStackArenaBytes ? arenas.take(bytes) : ArenaPool::Arena{};
  Call call{*this, pointers, lent.memory ? lent.memory.get() : stack.data(), workers, watcher};
  if (workers == 1) {
    for (const Entry& entry : entries_) {
      announce(call, entry);
      run_alone(call, entry, 0);
    }
  } else {
    call.counters = {new (call.arena + counters_start) Relay::Counter[workers + 1],
                     static_cast<size_t>(workers) + 1};
    run_team(host, call);
  }
  if (watcher != nullptr) watcher->end();
  if (call.failure) std::rethrow_exception(call.failure);
  const bool held = !call.strayed && checks_hold(call);
  if (lent.memory) arenas.give_back(std::move(lent));
  return call.spoiled ? Outcome::Spoiled : held ? Outcome::Done : Outcome::CheckFailed;
}

void Program::announce(const Call& call, const Entry& entry) const {
  if (call.watcher != nullptr && !call.spoiled) call.watcher->begin(&entry - entries_.data());
}

void Program::run_team(const Host& host, Call& call) const {
  Crowding& crowding = Crowding::of_this_thread();
  const Clock::time_point start = Clock::now();
  if (crowding.is_crowded(start)) {
    // In the same shares as a team, so that the results are the same.
    for (const Entry& entry : entries_) {
      announce(call, entry);
      run_alone(call, entry, 0, shares_of(call, entry));
    }
    return;
  }
  host.run_team(
      call.workers,
      [](void* context, int rank, int) {
        const Call& running = *static_cast<const Call*>(context);
        running.program.run_member(running, rank);
      },
      &call);
  const Clock::time_point end = Clock::now();
  crowding.record(end, end - start - call.worked,
                  std::chrono::duration_cast<Clock::duration>(call.worked * call.help));
}

bool Program::checks_hold(const Call& call) const {
  return std::ranges::all_of(
      checks_, [&](const Slot& check) { return *resolve(call, check) != std::byte{0}; });
}

int Program::shares_of(const Call& call, const Entry& entry) {
  return std::min(call.workers, entry.most_workers);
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

void Program::run_member(const Call& call, int rank) const {
  const Clock::time_point start = Clock::now();
  Relay relay(call.counters, rank);
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    if (rank == 0) announce(call, *entry);
    if (entry->most_workers == 1 && call.watcher == nullptr) {
      // A series of small steps is one share.
      const auto end = std::find_if(entry, entries_.end(),
                                    [](const Entry& next) { return next.most_workers > 1; });
      relay.run_phase(1, [&](int) {
        std::for_each(entry, end, [&](const Entry& each) { run_alone(call, each, rank); });
      });
      entry = end;
      continue;
    }
    const int shares = shares_of(call, *entry);
    for (int64_t phase = 0; phase < entry->step->phases; ++phase) {
      relay.run_phase(shares,
                      [&](int share) { run_share(call, *entry, rank, {share, shares, phase}); });
    }
    ++entry;
  }
  if (rank != 0) return;
  call.worked = Clock::now() - start - relay.waited();
  call.help = relay.help_received();
}

void Program::run_alone(const Call& call, const Entry& entry, int member, int shares) const {
  for (int64_t phase = 0; phase < entry.step->phases; ++phase) {
    for (int share = 0; share < shares; ++share)
      run_share(call, entry, member, {share, shares, phase});
  }
}

void Program::run_share(const Call& call, const Entry& entry, int member, Worker worker) const {
  if (call.spoiled.load(std::memory_order_relaxed)) return;
  if (entry.awaits_checks && !checks_hold(call)) return;
  auto* slots = reinterpret_cast<std::byte**>(call.arena + shared_bytes_ + member * slot_bytes_);
  for (size_t i = 0; i < entry.slots.size(); ++i) slots[i] = resolve(call, entry.slots[i]);
  worker.slots = slots;
  worker.scratch_stride = std::max(scratch_bytes_, round_up(entry.step->scratch_bytes, 64));
  worker.scratch =
      call.arena + shared_bytes_ + call.workers * slot_bytes_ + worker.rank * worker.scratch_stride;
  worker.spoiled = &call.spoiled;
  if (entry.checks_indices) worker.strayed = &call.strayed;
  try {
    entry.step->run(worker);
  } catch (const std::exception&) {
    if (!call.failed.exchange(true)) call.failure = std::current_exception();
    call.spoiled = true;
  }
}

}  // namespace glow::cpu
