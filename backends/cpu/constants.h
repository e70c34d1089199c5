// Values computed from weights alone: packed panels, folded batch norms.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "backends/cpu/program.h"

namespace glow::cpu {

// One such value, shared by all the plans of a group.
struct Constant {
  Constant(const Graph& graph, Jit& jit);

  Program program;
  int64_t bytes = 0;
  std::vector<op::Input> live_sources;

  std::mutex mutex;
  std::shared_ptr<std::byte> data;  // Replaced, never written again: other calls may be reading it.
  std::vector<uint64_t> hashes;     // Of the live sources that `data` was made from.
};

// The constants of one plan, brought up to date for each call.
class Constants {
 public:
  struct View {
    std::vector<const void*> pointers;
    std::vector<std::shared_ptr<std::byte>> owners;
  };

  explicit Constants(std::vector<std::shared_ptr<Constant>> constants);

  // Hashes the live weights, and computes whatever is missing or stale. The result may be
  // `storage`.
  const View& current(const Host& host, ArenaPool& arenas, std::span<const void* const> inputs,
                      int threads, View& storage) const {
    if (settled_.load(std::memory_order_acquire)) return settled_view_;
    return refresh(host, arenas, inputs, threads, storage);
  }

 private:
  struct Source {
    int64_t index = 0, first_byte = 0, bytes = 0;
  };

  const View& refresh(const Host& host, ArenaPool& arenas, std::span<const void* const> inputs,
                      int threads, View& storage) const;

  std::vector<std::shared_ptr<Constant>> constants_;
  std::vector<Source> sources_;
  std::vector<std::vector<size_t>> sources_of_;
  // Without live sources, the first view stays right for ever.
  mutable std::mutex mutex_;
  mutable std::atomic<bool> settled_ = false;
  mutable View settled_view_;
};

}  // namespace glow::cpu
