#include "backends/cuda/constants.h"

#include <cstring>

#include "torch_glow/kernels/layouts.h"
#include "torch_glow/runtime/counters.h"

namespace glow::cuda {

void* Constant::address(Call& call, Inputs inputs) {
  const std::scoped_lock lock(mutex_);
  // What a capture queues has not run, so it serves only that graph. A capture starts on an idle
  // device, so it need not wait for what is there.
  if (call.is_captured) return data_ ? data_.get() : call.keep(make_(call, inputs));
  if (!data_) {
    Memory data = make_(call, inputs);
    Handle event = nullptr;
    check_driver(driver().cuEventCreate(&event, kUntimedEvent), "make an event");
    made_ = Owned(event, driver().cuEventDestroy_v2);
    check_driver(driver().cuEventRecord(event, call.stream), "record an event");
    data_ = std::move(data);
    stream_ = call.stream;
  } else if (call.stream != stream_) {
    check_driver(driver().cuStreamWaitEvent(call.stream, made_.get(), 0), "wait for a weight");
    call.share(data_);
  }
  return data_.get();
}

Constant::Maker folding(const Graph& graph, const StepContext& context) {
  return [program = std::make_shared<Program>(graph, node_strides(graph), context),
          footprints = input_footprints(graph)](Call& call, Inputs inputs) {
    Memory result;
    std::vector<void*> addresses;
    for (const Program::Base& base : program->bases) {
      switch (base.kind) {
        case Buffer::Kind::Input:
          addresses.push_back(call.input(base, inputs[base.index], footprints[base.index]));
          break;
        case Buffer::Kind::Output:
          addresses.push_back((result = call.allocate(base.bytes)).get());
          break;
        case Buffer::Kind::Table:
          addresses.push_back(call.keep(call.copy_of(program->tables[base.index])));
          break;
        case Buffer::Kind::Temporary: addresses.push_back(call.keep(call.allocate(base.bytes)));
      }
    }
    program->run(0, program->steps.size(), addresses, call.stream);
    ++counters.weights_prepared;
    return result;
  };
}

void* Mirror::address(const Call& call, const void* first, Footprint footprint) {
  const std::byte* start = static_cast<const std::byte*>(first) - footprint.before;
  if (!data_ || std::ssize(sent_) != footprint.bytes || before_ != footprint.before ||
      std::memcmp(sent_.data(), start, sent_.size()) != 0) {
    data_ = nullptr;
    sent_.assign(start, start + footprint.bytes);
    before_ = footprint.before;
    data_ = call.copy_of(sent_.data() + before_, footprint, true);
  }
  return data_.get();
}

}  // namespace glow::cuda
