#pragma once

#include <functional>

#include "tests/emulator/emulator.h"

namespace glow::emulator {

using cuda::Handle;
using cuda::Status;

// Runs work now, or makes it a node if the stream is being captured.
void enqueue(Handle stream, std::function<void()> work);

// Gives 0, or else prints what `action` threw and gives a status that cuGetErrorString describes.
Status guarded(const std::function<void()>& action);

}  // namespace glow::emulator
