#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "torch_glow/runtime/host.h"

namespace glow::cpu {

// Memory that is read many times over, on huge pages where it is large enough and the system has
// them.
std::shared_ptr<std::byte> allocate_lasting(const Host& host, int64_t bytes);

// Lends an arena to each running call, and keeps them in between: fresh pages cost more than most
// kernels do.
class ArenaPool {
 public:
  struct Arena {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = 0;
  };

  explicit ArenaPool(const Host& host) : host_(host) {}
  Arena take(int64_t bytes);
  void give_back(Arena arena);

 private:
  const Host& host_;
  std::mutex mutex_;
  std::vector<Arena> idle_;
};

}  // namespace glow::cpu
