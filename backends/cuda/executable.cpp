#include "backends/cuda/executable.h"

namespace glow::cuda {
namespace {

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(std::shared_ptr<Shared> shared, BoundProgram bound)
      : shared_(std::move(shared)),
        bound_(std::make_shared<const BoundProgram>(std::move(bound))),
        program_(bound_->program) {}

  ~CudaExecutable() override {
    const ContextScope scope(shared_->gpu);
    const SetupScope setup;
    lanes_.clear();
  }

  bool run(Inputs inputs, std::span<void* const> outputs, int /*threads*/) const override {
    Call call(shared_->gpu, shared_->devices, bound_->on_host);
    if (call.is_captured) return run_captured(call, inputs, outputs);
    Lane& lane = lane_of(call.stream);
    Shared::Workspace& workspace = lane.workspace;
    const std::scoped_lock lock(workspace.mutex);
    if (lane.addresses.empty()) lane.addresses = constant_addresses(call, inputs);
    if (const int64_t bytes = program_.bases[0].bytes; workspace.bytes < bytes) {
      // Each move costs every plan its graph, so an arena that has grown leaves room to grow on.
      const int64_t roomy = std::exchange(workspace.bytes, 0) * 5 / 4;
      workspace.arena = nullptr;
      workspace.arena = call.allocate(std::max(bytes, roomy));
      workspace.bytes = std::max(bytes, roomy);
    }
    lane.addresses[0] = workspace.arena.get();
    place_tensors(call, inputs, outputs, workspace.mirrors, lane.addresses);
    if (KernelWatcher* watcher = KernelWatcher::active) {
      watcher->start(*this);
      program_.run(lane.addresses, call.stream, *watcher);
    } else {
      lane.replay.run(lane.addresses, call.stream);
    }
    return call.finish(lane.addresses[0], program_.checks);
  }

  void prepare(Inputs inputs, int /*threads*/) const override {
    Call call(shared_->gpu, shared_->devices, bound_->on_host);
    if (call.is_captured) return;
    constant_addresses(call, inputs);
    call.finish(nullptr, 0);
  }

  std::vector<KernelInfo> kernels() const override {
    std::vector<KernelInfo> all;
    for (const Step& step : program_.steps) all.push_back(step.info);
    return all;
  }

 private:
  struct Lane {
    Shared::Workspace& workspace;
    Replay replay;
    std::vector<void*> addresses;
  };

  Lane& lane_of(Handle stream) const {
    const std::scoped_lock lock(shared_->mutex);
    if (const auto found = lanes_.find(stream); found != lanes_.end()) return found->second;
    return lanes_.emplace(stream, Lane{shared_->workspaces[stream], {shared_->gpu, program_}})
        .first->second;
  }

  // The caller's graph may be replayed on any stream, so it gets an arena from its own pool.
  bool run_captured(Call& call, Inputs inputs, std::span<void* const> outputs) const {
    {
      const std::scoped_lock lock(shared_->mutex);
      shared_->captured.insert(bound_);
    }
    // A library may still have to load its kernels.
    const SetupScope setup;
    std::vector<void*> addresses = constant_addresses(call, inputs);
    addresses[0] = call.keep(call.allocate(program_.bases[0].bytes));
    std::map<int64_t, Mirror> none;
    place_tensors(call, inputs, outputs, none, addresses);
    program_.run(0, program_.steps.size(), addresses, call.stream);
    return call.finish(addresses[0], program_.checks);
  }

  // One for each base, null for those that are no constants.
  std::vector<void*> constant_addresses(Call& call, Inputs inputs) const {
    std::vector<void*> addresses;
    for (const auto& constant : bound_->constants)
      addresses.push_back(constant ? constant->address(call, inputs) : nullptr);
    return addresses;
  }

  void place_tensors(Call& call, Inputs inputs, std::span<void* const> outputs,
                     std::map<int64_t, Mirror>& mirrors, std::vector<void*>& addresses) const {
    for (size_t i = 1; i < addresses.size(); ++i) {
      if (bound_->constants[i]) continue;
      const Program::Base& base = program_.bases[i];
      if (base.kind == Buffer::Kind::Output) {
        addresses[i] = call.output(base, outputs[base.index]);
        continue;
      }
      const Footprint footprint = bound_->footprints[base.index];
      addresses[i] = bound_->mirrored[i]
                         ? mirrors[base.index].address(call, inputs[base.index], footprint)
                         : call.input(base, inputs[base.index], footprint);
    }
  }

  std::shared_ptr<Shared> shared_;
  std::shared_ptr<const BoundProgram> bound_;
  const Program& program_;
  mutable std::map<Handle, Lane> lanes_;  // By stream.
};

}  // namespace

std::shared_ptr<const Executable> make_executable(std::shared_ptr<Shared> shared,
                                                  BoundProgram bound) {
  return std::make_shared<CudaExecutable>(std::move(shared), std::move(bound));
}

}  // namespace glow::cuda
