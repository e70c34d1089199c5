#include "torch_glow/runtime/counters.h"

namespace glow {

constinit Counters counters;

}  // namespace glow
