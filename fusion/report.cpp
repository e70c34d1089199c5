#include "fusion/report.h"

namespace glow::fusion {

constinit thread_local Report* Report::active = nullptr;

}  // namespace glow::fusion
