// Runs a kernel block by block. A warp runs the lanes that are furthest behind, together.
#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "tests/emulator/memory.h"
#include "tests/emulator/ptx.h"
#include "torch_glow/ir/error.h"

namespace glow::emulator {
namespace {

using Kind = Instruction::Kind;
using Space = Instruction::Space;

struct Warp {
  int first_thread = 0;
  std::vector<Register> registers;
  std::array<size_t, kLanes> next{};
  // The lanes that have not ended, and those of them that wait for others.
  uint32_t alive = 0, waiting = 0;
  bool has_waited = false;  // For the kernels before this one.
};

// Who last touched a byte of shared memory, and after how many barriers.
struct Touch {
  static constexpr int kSeveral = -1;
  int written_at = -1, writer = 0, read_at = -1, reader = 0;
};

float single(uint64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }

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

void shuffle(const Instruction& in, Register* r) {
  const Register source = r[in.operands[1][0]];
  const bool up = in.has("up"), across = in.has("bfly");
  ensure(up || across || in.has("idx"), "the emulator does not know it");
  for (int lane = 0; lane < kLanes; ++lane) {
    const int given = static_cast<int>(r[in.operands[2][0]][lane] & 31);
    const int other = up ? lane - given : across ? lane ^ given : given;
    r[in.operands[0][0]][lane] = source[other >= 0 ? other : lane];
    if (in.operands[0].size() > 1) r[in.operands[0][1]][lane] = other >= 0;
  }
}

// mma.m16n8k8 on TF32 and mma.m16n8k16 on half types, with the fragments of the PTX manual.
void multiply(const Instruction& in, Register* r) {
  const Type type = in.types.at(1);
  const int per_word = 32 / type.bits;
  const auto element = [&](int id, int lane, int i) {
    const uint64_t bits = r[id][lane] >> 16 * i;
    return type.kind == 'T'   ? single(bits & ~0x1fffU)
           : type.kind == 'B' ? from_bf16(bits)
                              : from_f16(bits);
  };
  std::array<std::array<float, 16>, 16> a{}, b{};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < per_word; ++i) {
      const auto depth = [&](int half) { return (4 * half + lane % 4) * per_word + i; };
      for (int n = 0; n < 4; ++n)
        a[lane / 4 + 8 * (n % 2)][depth(n / 2)] = element(in.operands[1][n], lane, i);
      for (int n = 0; n < 2; ++n) b[lane / 4][depth(n)] = element(in.operands[2][n], lane, i);
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int n = 0; n < 4; ++n) {
      float sum = single(r[in.operands[3][n]][lane]);
      for (int k = 0; k < 8 * per_word; ++k)
        sum += a[lane / 4 + 8 * (n / 2)][k] * b[lane % 4 * 2 + n % 2][k];
      r[in.operands[0][n]][lane] = std::bit_cast<uint32_t>(sum);
    }
  }
}

class Machine {
 public:
  Machine(const Module& module, unsigned threads, std::vector<uint64_t> arguments)
      : module_(module),
        arguments_(std::move(arguments)),
        warps_(threads / kLanes),
        shared_(module.shared_bytes),
        local_(module.local_bytes * threads),
        ranges_(module.code.size()) {
    for (int thread = 0; Warp& warp : warps_) {
      warp.first_thread = thread;
      warp.registers.resize(module.registers);
      for (const auto& [bits, id] : module.constants) warp.registers[id].fill(bits);
      for (uint64_t& number : warp.registers[kThread]) number = thread++;
    }
  }

  void run_block(unsigned block) {
    touches_.assign(shared_.size(), {});
    for (Warp& warp : warps_) {
      warp.registers[kBlock].fill(block);
      warp.next.fill(module_.entry);
      warp.alive = ~0U;
      warp.has_waited = false;
    }
    for (barriers_ = 0;; ++barriers_) {
      for (Warp& warp : warps_) run_warp(warp);
      if (std::ranges::all_of(warps_, [](const Warp& warp) { return warp.alive == 0; })) return;
      const size_t barrier = warps_[0].next[0];
      for (Warp& warp : warps_) {
        ensure(warp.waiting == ~0U && std::ranges::count(warp.next, barrier) == kLanes,
               "not all threads reach a barrier");
        warp.waiting = 0;
        warp.next.fill(barrier + 1);
      }
    }
  }

  const Instruction* current = nullptr;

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
      if (current->kind == Kind::Barrier) return;
      (current->kind == Kind::Shuffle ? shuffle : multiply)(*current, warp.registers.data());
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
        case Kind::Barrier:
        case Kind::Shuffle:
        case Kind::Multiply: warp.waiting |= active; go_to(active, at);
      }
      return go_to(mask & ~active, at + 1);
    }
    go_to(mask, at);
  }

  void touch_shared(uint64_t address, uint64_t bytes, int thread, bool writes) {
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
  }

  std::byte* locate(const Warp& warp, int lane, const Instruction& in, uint64_t address,
                    uint64_t bytes, Range& known) {
    Space space = in.space;
    if (space == Space::Generic) {
      space = address >= kSharedWindow  ? Space::Shared
              : address >= kLocalWindow ? Space::Local
                                        : Space::Global;
    }
    if ((address & (bytes - 1)) != 0) fail("an access is misaligned");
    if (space == Space::Global) {
      auto* start = std::bit_cast<std::byte*>(address);
      if (!known.holds(address, bytes)) {
        known = expect_allocated(start, bytes);
        const bool is_table = std::ranges::any_of(module_.globals, [&](const auto& table) {
          return std::bit_cast<uint64_t>(table.get()) == known.begin;
        });
        ensure(!module_.must_wait || is_table || !in.has("nc"), "an operand is read as a constant");
      }
      if (module_.must_wait && !warp.has_waited) fail("memory is accessed before the wait");
      return start;
    }
    address = static_cast<uint32_t>(address);
    const int thread = warp.first_thread + lane;
    const std::span memory =
        space == Space::Shared ? std::span(shared_)
        : space == Space::Local
            ? std::span(local_).subspan(thread * module_.local_bytes, module_.local_bytes)
            : std::as_writable_bytes(std::span(arguments_));
    if (address + bytes > memory.size()) fail("an access is out of bounds");
    if (space == Space::Shared) touch_shared(address, bytes, thread, in.kind != Kind::Load);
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
  std::vector<uint64_t> arguments_;
  std::vector<Warp> warps_;
  std::vector<std::byte> shared_, local_;
  std::vector<Touch> touches_;
  std::vector<Range> ranges_;  // For each instruction, the allocation that it last reached.
  int barriers_ = 0;
};

}  // namespace

void run_kernel(const Module& module, unsigned blocks, unsigned threads,
                const std::vector<uint64_t>& arguments) {
  Machine machine(module, threads, arguments);
  try {
    for (unsigned block = 0; block < blocks; ++block) machine.run_block(block);
  } catch (const std::exception& error) {
    throw std::runtime_error(text(error.what(), ", at ", machine.current->text));
  }
}

}  // namespace glow::emulator
