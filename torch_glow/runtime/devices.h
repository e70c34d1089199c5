#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace glow {

// What the CUDA backend borrows from the program that it runs in, which it then shares a GPU with.
class Devices {
 public:
  virtual ~Devices() = default;

  // The index of the device that the calling thread has chosen.
  virtual int current() const = 0;
  // The driver's handle of the stream that the calling thread has chosen on a device.
  virtual void* stream(int device) const = 0;
  // Uninitialised memory, aligned to 256 bytes. It may be let go while work that uses it is still
  // queued on the current stream.
  virtual std::shared_ptr<std::byte> allocate(int device, int64_t bytes) const = 0;
  // Makes that true of the current stream too, for a result of `allocate` on another.
  virtual void share(int device, const std::shared_ptr<std::byte>& memory) const = 0;
};

}  // namespace glow
