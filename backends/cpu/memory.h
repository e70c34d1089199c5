#pragma once

#include <memory>

#include "torch_glow/runtime/host.h"

namespace glow::cpu {

// Lends an arena to each running call, and keeps them in between: fresh pages cost more than most
// kernels do. Pools lend each other's idle arenas, so groups that run in turn need only one. An
// arena goes with the pool that made it.
class ArenaPool {
 public:
  struct Arena {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = 0;
    std::weak_ptr<void> maker;
  };

  explicit ArenaPool(const Host& host) : host_(host) {}
  ArenaPool(const ArenaPool&) = delete;
  ArenaPool& operator=(const ArenaPool&) = delete;
  ~ArenaPool();

  Arena take(int64_t bytes);
  void give_back(Arena arena);

 private:
  const Host& host_;
  std::shared_ptr<void> alive_ = std::make_shared<bool>();
};

}  // namespace glow::cpu
