// Runs a kernel cluster by cluster. A warp runs the lanes that are furthest behind, together.
#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <set>
#include <span>

#include "tests/emulator/collectives.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/ptx.h"
#include "torch_glow/ir/error.h"

namespace glow::emulator {
namespace {

using Kind = Instruction::Kind;
using Space = Instruction::Space;

// An asynchronous copy lands only when it is waited for.
struct Copy {
  int lane = 0, group = 0;
  uint64_t to = 0, bytes = 0;
  std::array<std::byte, 16> data{};
};

struct Warp {
  int first_thread = 0;
  std::vector<Register> registers;
  std::array<size_t, kLanes> next{};
  // The lanes that have not ended, and those of them that wait for others.
  uint32_t alive = 0, waiting = 0;
  bool has_waited = false;  // For the kernels before this one.
  std::vector<Copy> copies;
  std::array<int, kLanes> groups{};  // Of copies that each lane has committed.
};

// Who last touched a byte of shared memory, and after how many barriers.
struct Touch {
  static constexpr int kSeveral = -1;
  int written_at = -1, writer = 0, read_at = -1, reader = 0;
};

// A generic address in the shared memory of a cluster's block has its rank, plus one, in these
// bits.
constexpr int kRankShift = 32;

// The allocations that kernels which may still be running have written.
thread_local std::set<uint64_t> being_written;

uint64_t atomic_result(const Instruction& in, uint64_t old, uint64_t a, uint64_t b) {
  const Type type = in.types[0];
  old = extended(old, type);
  a = extended(a, type);
  if (in.has("cas")) return old == a ? b : old;
  if (in.has("add") && type.kind == 'f') {
    return type.bits == 32
               ? std::bit_cast<uint32_t>(single(old) + single(a))
               : std::bit_cast<uint64_t>(std::bit_cast<double>(old) + std::bit_cast<double>(a));
  }
  if (in.has("add")) return old + a;
  ensure(type.kind == 's' && (in.has("min") || in.has("max")), "the emulator does not know it");
  return (static_cast<int64_t>(old) < static_cast<int64_t>(a)) == in.has("min") ? old : a;
}

class Machine {
 public:
  Machine(const Module& module, const Run& run, std::deque<Machine>& cluster)
      : module_(module),
        cluster_(cluster),
        arguments_(run.arguments),
        warps_(run.threads / kLanes),
        shared_(run.dynamic_bytes > 0 ? kDynamicStart + run.dynamic_bytes : module.shared_bytes),
        local_(module.local_bytes * run.threads),
        ranges_(module.code.size()) {
    for (int thread = 0; Warp& warp : warps_) {
      warp.first_thread = thread;
      warp.registers.resize(module.registers);
      for (const auto& [bits, id] : module.constants) warp.registers[id].fill(bits);
      for (uint64_t& number : warp.registers[kThread]) number = thread++;
    }
  }

  void start(unsigned block) {
    barriers_ = met_at_ = 0;
    touches_.assign(shared_.size(), {});
    for (Warp& warp : warps_) {
      warp.registers[kBlock].fill(block);
      warp.next.fill(module_.entry);
      warp.alive = ~0U;
      warp.has_waited = false;
      warp.copies.clear();
    }
  }

  // Until the block ends, or all of it has come to a barrier of its cluster. Warps that have ended
  // do not count.
  void run() {
    for (bool is_cluster = false; !is_cluster;) {
      for (Warp& warp : warps_) run_warp(warp);
      if (has_ended()) {
        ensure(!module_.must_wait || std::ranges::any_of(warps_, &Warp::has_waited),
               "a block ends before the kernels before it");
        return;
      }
      const size_t barrier = std::ranges::find_if(warps_, &Warp::alive)->next[0];
      for (Warp& warp : warps_) {
        if (warp.alive == 0) continue;
        ensure(warp.waiting == ~0U && std::ranges::count(warp.next, barrier) == kLanes,
               "not all threads reach a barrier");
        warp.waiting = 0;
        warp.next.fill(barrier + 1);
      }
      ++barriers_;
      is_cluster = module_.code[barrier].kind == Kind::Cluster;
    }
  }

  bool has_ended() const { return std::ranges::none_of(warps_, &Warp::alive); }
  void meet() { met_at_ = barriers_; }

  static inline thread_local const Instruction* current = nullptr;

 private:
  // Until it ends, or all of it waits at a barrier.
  void run_warp(Warp& warp) {
    while (warp.alive != 0) {
      const uint32_t ready = warp.alive & ~warp.waiting;
      if (ready != 0) {
        size_t first = SIZE_MAX, second = SIZE_MAX;
        uint32_t mask = 0;
        for_each_lane(ready, [&](int lane) { first = std::min(first, warp.next[lane]); });
        for_each_lane(ready, [&](int lane) {
          if (warp.next[lane] == first) {
            mask |= 1U << lane;
          } else {
            second = std::min(second, warp.next[lane]);
          }
        });
        run_lanes(warp, mask, first, second);
        continue;
      }
      const size_t at = warp.next[std::countr_zero(warp.alive)];
      current = &module_.code[at];
      ensure(warp.waiting == ~0U && std::ranges::count(warp.next, at) == kLanes,
             "not all lanes reach an instruction that needs them all");
      if (current->kind == Kind::Barrier || current->kind == Kind::Cluster) return;
      Register* r = warp.registers.data();
      if (current->kind == Kind::LoadMatrices) {
        MatrixRows rows;
        for (int lane = 0; lane < kLanes; ++lane) {
          const uint64_t address = r[current->operands[1][0]][lane] + current->offset;
          std::memcpy(rows[lane].data(), in_shared(address, 16, warp.first_thread + lane, false),
                      16);
        }
        load_matrices(*current, r, rows);
      } else {
        (current->kind == Kind::Shuffle ? shuffle : multiply)(*current, r);
      }
      warp.waiting = 0;
      warp.next.fill(at + 1);
    }
  }

  // Until the lanes part, wait, or catch up with others at `limit`.
  void run_lanes(Warp& warp, uint32_t mask, size_t at, size_t limit) {
    Register* r = warp.registers.data();
    const auto go_to = [&](uint32_t lanes, size_t place) {
      for_each_lane(lanes, [&](int lane) { warp.next[lane] = place; });
    };
    for (; at < limit; ++at) {
      const Instruction& in = *(current = &module_.code.at(at));
      uint32_t active = mask;
      if (in.predicate >= 0) {
        for_each_lane(mask, [&](int lane) {
          if (((r[in.predicate][lane] & 1) != 0) == in.negated) active &= ~(1U << lane);
        });
        if (active == 0) continue;
      }
      switch (in.kind) {
        case Kind::Compute: in.operation(r, active); continue;
        case Kind::Load:
        case Kind::Store:
        case Kind::Atomic: access(warp, active, in, ranges_[at]); continue;
        case Kind::Wait: warp.has_waited |= in.has("wait"); continue;
        case Kind::Prefetch: continue;
        case Kind::Trap: fail("device-side assert triggered");
        case Kind::CopyAsync:
          for_each_lane(active, [&](int lane) { copy_async(warp, lane, in, ranges_[at]); });
          continue;
        case Kind::MapToBlock:
          for_each_lane(active, [&](int lane) {
            r[in.operands[0][0]][lane] =
                r[in.operands[1][0]][lane] + ((r[in.operands[2][0]][lane] + 1) << kRankShift);
          });
          continue;
        case Kind::Copy:
          for_each_lane(active, [&](int lane) {
            std::byte* frame = local_.data() + (warp.first_thread + lane) * module_.local_bytes;
            std::memcpy(frame + r[in.operands[0][0]][0], frame + r[in.operands[1][0]][0],
                        in.offset);
          });
          continue;
        case Kind::Call:
          for_each_lane(active, [&](int lane) { r[in.operands[0][0]][lane] = at + 1; });
          [[fallthrough]];
        case Kind::Branch: go_to(active, in.target); break;
        case Kind::Return:
          for_each_lane(active, [&](int lane) { warp.next[lane] = r[in.operands[0][0]][lane]; });
          break;
        case Kind::Exit: warp.alive &= ~active; break;
        case Kind::Cluster:
          if (in.has("arrive")) continue;
          [[fallthrough]];
        case Kind::Barrier:
        case Kind::LoadMatrices:
        case Kind::Shuffle:
        case Kind::Multiply: warp.waiting |= active; go_to(active, at);
      }
      return go_to(mask & ~active, at + 1);
    }
    go_to(mask, at);
  }

  void copy_async(Warp& warp, int lane, const Instruction& in, Range& known) {
    const auto operand = [&](size_t i) { return warp.registers[in.operands[i][0]][lane]; };
    const int thread = warp.first_thread + lane;
    if (in.has("commit_group")) {
      ++warp.groups[lane];
    } else if (in.has("wait_group")) {
      std::erase_if(warp.copies, [&](const Copy& copy) {
        if (copy.lane != lane || copy.group + static_cast<int>(operand(0)) >= warp.groups[lane])
          return false;
        std::memcpy(in_shared(copy.to, copy.bytes, thread, true), copy.data.data(), copy.bytes);
        return true;
      });
    } else {
      Copy copy{lane, warp.groups[lane], operand(0), operand(2)};
      if (const auto read = static_cast<uint32_t>(operand(3)))
        std::memcpy(copy.data.data(), in_global(warp, in, operand(1), read, known), read);
      std::memset(in_shared(copy.to, copy.bytes, thread, true), 0xff, copy.bytes);
      warp.copies.push_back(copy);
    }
  }

  std::byte* in_global(const Warp& warp, const Instruction& in, uint64_t address, uint64_t bytes,
                       Range& known) const {
    ensure((address & (bytes - 1)) == 0, "an access is misaligned");
    auto* start = std::bit_cast<std::byte*>(address);
    const bool writes = in.kind == Kind::Store || in.kind == Kind::Atomic;
    if (!known.holds(address, bytes)) {
      known = expect_allocated(start, bytes);
      if (writes) being_written.insert(known.begin);
      ensure(!module_.must_wait || !in.has("nc") || !being_written.contains(known.begin),
             "an operand is read as a constant");
    }
    if (module_.must_wait && !warp.has_waited && being_written.contains(known.begin))
      fail("memory is accessed before the wait");
    return start;
  }

  std::byte* in_shared(uint64_t generic, uint64_t bytes, int thread, bool writes) {
    const auto address = static_cast<uint32_t>(generic);
    ensure((address & (bytes - 1)) == 0, "an access is misaligned");
    ensure(address + bytes <= shared_.size(), "an access is out of bounds");
    if (const auto rank = generic >= kSharedWindow ? (generic - kSharedWindow) >> kRankShift : 0) {
      Machine& owner = cluster_.at(rank - 1);
      const int written_at = owner.touches_[address].written_at;
      ensure(!writes && !owner.has_ended() && written_at >= 0 && written_at < owner.met_at_,
             "blocks race in shared memory");
      return owner.shared_.data() + address;
    }
    for (Touch& touch : std::span(touches_).subspan(address, bytes)) {
      const bool was_read = touch.read_at == barriers_ && touch.reader != thread;
      if ((touch.written_at == barriers_ && touch.writer != thread) || (writes && was_read))
        fail("threads race in shared memory");
      if (writes) {
        std::tie(touch.written_at, touch.writer) = std::pair(barriers_, thread);
      } else {
        if (touch.written_at < 0) fail("shared memory is read before it is written");
        std::tie(touch.read_at, touch.reader) =
            std::pair(barriers_, was_read ? Touch::kSeveral : thread);
      }
    }
    return shared_.data() + address;
  }

  std::byte* locate(const Warp& warp, int lane, const Instruction& in, uint64_t address,
                    uint64_t bytes, Range& known) {
    Space space = in.space;
    if (space == Space::Generic) {
      space = address >= kSharedWindow  ? Space::Shared
              : address >= kLocalWindow ? Space::Local
                                        : Space::Global;
    }
    const int thread = warp.first_thread + lane;
    if (space == Space::Global) return in_global(warp, in, address, bytes, known);
    if (space == Space::Shared) return in_shared(address, bytes, thread, in.kind != Kind::Load);
    address = static_cast<uint32_t>(address);
    const std::span memory =
        space == Space::Local
            ? std::span(local_).subspan(thread * module_.local_bytes, module_.local_bytes)
            : std::as_writable_bytes(std::span(arguments_));
    ensure((address & (bytes - 1)) == 0, "an access is misaligned");
    ensure(address + bytes <= memory.size(), "an access is out of bounds");
    return memory.data() + address;
  }

  void access(Warp& warp, uint32_t mask, const Instruction& in, Range& known) {
    Register* r = warp.registers.data();
    const bool stores = in.kind == Kind::Store;
    const std::vector<int>& values = in.operands[stores ? 1 : 0];
    const Register& addresses = r[in.operands[stores ? 0 : 1][0]];
    const Type type = in.types[0];
    const size_t size = type.bits / 8;
    const auto copy = [size](void* to, const void* from) {
      size == 4 ? std::memcpy(to, from, 4) : std::memcpy(to, from, size);
    };
    for_each_lane(mask, [&](int lane) {
      std::byte* place =
          locate(warp, lane, in, addresses[lane] + in.offset, size * values.size(), known);
      for (int id : values) {
        uint64_t bits = 0;
        if (stores) {
          copy(place, &r[id][lane]);
        } else {
          copy(&bits, place);
          if (in.kind == Kind::Atomic) {
            const uint64_t result =
                atomic_result(in, bits, r[in.operands[2][0]][lane], r[in.operands.back()[0]][lane]);
            copy(place, &result);
          }
          r[id][lane] = extended(bits, type);
        }
        place += size;
      }
    });
  }

  const Module& module_;
  std::deque<Machine>& cluster_;
  std::vector<uint64_t> arguments_;
  std::vector<Warp> warps_;
  std::vector<std::byte> shared_, local_;
  std::vector<Touch> touches_;
  std::vector<Range> ranges_;      // For each instruction, the allocation that it last reached.
  int barriers_ = 0, met_at_ = 0;  // The second counts those before the cluster last met.
};

}  // namespace

void run_kernel(const Module& module, const Run& run) {
  if (!run.is_early) being_written.clear();
  std::deque<Machine> cluster;
  for (int64_t rank = 0; rank < module.cluster; ++rank) cluster.emplace_back(module, run, cluster);
  try {
    for (unsigned block = 0; block < run.blocks;) {
      for (Machine& machine : cluster) machine.start(block++);
      while (!cluster[0].has_ended()) {
        for (Machine& machine : cluster) machine.run();
        for (Machine& machine : cluster) {
          ensure(machine.has_ended() == cluster[0].has_ended(), "not all blocks reach a barrier");
          machine.meet();
        }
      }
    }
  } catch (const std::exception& error) {
    throw std::runtime_error(text(error.what(), ", at ", Machine::current->text));
  }
}

}  // namespace glow::emulator
