#include "torch_glow/runtime/backend.h"

namespace glow {

constinit thread_local KernelWatcher* KernelWatcher::active = nullptr;

}  // namespace glow
