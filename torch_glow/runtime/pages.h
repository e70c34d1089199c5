#pragma once

#include <memory>
#include <span>
#include <vector>

#include "torch_glow/runtime/host.h"

namespace glow {

// Memory of which as much is on huge pages as fills them, if the system has them.
std::shared_ptr<std::byte> allocate_on_huge_pages(const Host& host, int64_t bytes);

// What `allocate_lasting` really gives for a request of this size.
int64_t lasting_bytes(int64_t bytes);

// Memory that is read many times over, and so is rounded up to the nearest huge page.
std::shared_ptr<std::byte> allocate_lasting(const Host& host, int64_t bytes);

// Parts of one such block, in order and aligned to 64 bytes. Each counts its own owners, and the
// block goes with the last part.
std::vector<std::shared_ptr<std::byte>> allocate_together(const Host& host,
                                                          std::span<const int64_t> sizes);

}  // namespace glow
