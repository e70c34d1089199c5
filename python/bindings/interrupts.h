#pragma once

namespace glow::python {

// From now on, SIGINT ends a compilation on the main thread, and Python then calls its handler.
void watch_interrupts();

}  // namespace glow::python
