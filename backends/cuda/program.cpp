#include "backends/cuda/program.h"

#include <algorithm>

#include "backends/cuda/dependencies.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/runtime/memory_plan.h"

namespace glow::cuda {
namespace {

// What the libraries ask of a workspace.
constexpr int64_t kAlignment = 256;
// A small buffer is set aside so many steps early, so that steps which are independent do not wait
// for each other only because they reuse memory.
constexpr size_t kLookahead = 6;
constexpr int64_t kMostEarlyBytes = 16 << 20;

// The checks come first, side by side, so that one copy fetches them.
MemoryPlan plan_arena(const Schedule& schedule, const std::vector<Step>& steps) {
  Schedule uses{schedule.buffers, std::vector<Kernel>(steps.size())};
  for (Buffer& buffer : uses.buffers) buffer.bytes = round_up(buffer.bytes, kAlignment);
  for (int32_t check : schedule.checks) uses.buffers[check].bytes = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    for (const Step::Operand& operand : steps[i].operands) {
      uses.kernels[i].slots.push_back(operand.place);
      if (uses.buffers[operand.place.buffer].bytes <= kMostEarlyBytes)
        uses.kernels[i - std::min(i, kLookahead)].slots.push_back(operand.place);
    }
  }
  MemoryPlan plan = plan_memory(uses);
  const int64_t start = round_up(std::ssize(schedule.checks), kAlignment);
  for (int64_t& offset : plan.offsets) offset += start;
  for (int64_t i = 0; int32_t check : schedule.checks) plan.offsets[check] = i++;
  plan.bytes += start;
  return plan;
}

// A step's arguments, as the driver and the libraries take them. They last until the next use.
struct Arguments {
  static Arguments& of(const Step& step, Program::Addresses addresses) {
    thread_local Arguments reused;
    reused.values.clear();
    reused.pointers.clear();
    for (const Step::Operand& operand : step.operands) {
      const auto& [base, offset] = operand.place;
      reused.values.push_back(static_cast<std::byte*>(addresses[base]) + offset);
    }
    if (const auto* launch = std::get_if<Launch>(&step.work)) {
      for (void*& value : reused.values) reused.pointers.push_back(static_cast<void*>(&value));
      for (const int64_t& number : launch->numbers)
        reused.pointers.push_back(const_cast<int64_t*>(&number));
    }
    return reused;
  }

  std::vector<void*> values, pointers;
};

}  // namespace

Program::Program(const Graph& graph, const std::vector<Strides>& strides,
                 const StepContext& context)
    : features(context.features) {
  features.overlap &= context.gpu.architecture >= 90;
  Schedule schedule = make_schedule(graph, strides);
  if (should_dump("kernels")) dump("kernels", text(schedule));
  std::ranges::sort(schedule.checks);
  schedule.checks.erase(std::ranges::unique(schedule.checks).begin(), schedule.checks.end());
  steps = write_steps(schedule, context);
  checks = std::ssize(schedule.checks);
  const MemoryPlan memory = plan_arena(schedule, steps);
  predecessors = find_predecessors(steps, schedule.buffers, memory.offsets);

  bases = {{Buffer::Kind::Temporary, 0, memory.bytes}};
  std::map<int32_t, int32_t> base_of_buffer;
  for (Step& step : steps) {
    step.info.reads = step.info.writes = {};
    for (Step::Operand& operand : step.operands) {
      const int32_t number = operand.place.buffer;
      (operand.written ? step.info.writes : step.info.reads).push_back(number);
      const Buffer& buffer = schedule.buffers[number];
      if (buffer.kind == Buffer::Kind::Temporary) {
        operand.place = {0, operand.place.byte_offset + memory.offsets[number]};
        continue;
      }
      const auto [entry, fresh] = base_of_buffer.try_emplace(number, bases.size());
      if (fresh) {
        Base& base = bases.emplace_back(Base{buffer.kind, buffer.index, buffer.bytes});
        if (buffer.kind == Buffer::Kind::Output) {
          base.bytes = graph[graph.outputs[buffer.index].node].type.bytes();
        } else if (buffer.kind == Buffer::Kind::Table) {
          base.index = std::ssize(tables);
          tables.push_back(graph[static_cast<NodeId>(buffer.index)].as<op::Constant>()->bytes);
        }
      }
      operand.place.buffer = entry->second;
      bases[entry->second].aligned |= operand.aligned;
    }
  }
}

void Program::run(size_t first, size_t end, Addresses addresses, Handle stream) const {
  for (size_t i = first; i < end; ++i)
    run_step(i, addresses, stream, features.overlap && i > first && is_launch(i - 1));
}

void Program::run(Addresses addresses, Handle stream, KernelWatcher& watcher) const {
  const auto settle = [&] {
    if (watcher.wants_times) check_driver(driver().cuStreamSynchronize(stream), "time a kernel");
  };
  for (size_t i = 0, number = 0; i < steps.size(); ++i) {
    if (!steps[i].info.joins_previous) {
      settle();
      watcher.begin(number++);
    }
    run_step(i, addresses, stream, false);
  }
  settle();
  watcher.end();
}

void Program::run_step(size_t step, Addresses addresses, Handle stream, bool early) const {
  Arguments& arguments = Arguments::of(steps[step], addresses);
  const auto* launch = std::get_if<Launch>(&steps[step].work);
  if (launch == nullptr) return std::get<LibraryCall>(steps[step].work)(arguments.values, stream);
  LaunchAttribute attribute{kEarlyLaunch, {1}};
  const LaunchConfig config{{launch->blocks, 1, 1},
                            {launch->threads, 1, 1},
                            static_cast<unsigned>(launch->function->dynamic_bytes),
                            stream,
                            &attribute,
                            early ? 1U : 0U};
  check_driver(driver().cuLaunchKernelEx(&config, launch->function->handle,
                                         arguments.pointers.data(), nullptr),
               "launch a kernel");
}

void Program::update_node(size_t step, Addresses addresses, Handle executable, Handle node) const {
  const auto& launch = std::get<Launch>(steps[step].work);
  const KernelNode parameters{launch.function->handle,
                              {launch.blocks, 1, 1},
                              {launch.threads, 1, 1},
                              static_cast<unsigned>(launch.function->dynamic_bytes),
                              Arguments::of(steps[step], addresses).pointers.data()};
  check_driver(driver().cuGraphExecKernelNodeSetParams_v2(executable, node, &parameters),
               "update a CUDA graph");
}

}  // namespace glow::cuda
