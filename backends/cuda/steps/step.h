// A kernel of the schedule becomes steps: launches of generated kernels, and calls of libraries.
#pragma once

#include <functional>
#include <utility>
#include <variant>

#include "backends/cuda/codegen/kernels.h"
#include "backends/cuda/features.h"
#include "backends/cuda/jit.h"
#include "torch_glow/runtime/backend.h"

namespace glow::cuda {

struct Launch {
  // The rest is made from these once the steps have been joined.
  std::vector<std::shared_ptr<const Part>> parts;
  std::shared_ptr<const Function> function;
  unsigned blocks = 1, threads = 1;
  std::vector<int64_t> numbers;
};

// Queues its work on a stream, given its operands' addresses. It allocates nothing.
using LibraryCall = std::function<void(std::span<void* const>, Handle stream)>;

struct Step {
  struct Operand {
    int32_t slot = 0;
    bool written = false;
    bool aligned = false;  // Its buffer has to start at a multiple of kVectorBytes.
    Place place;
  };

  KernelInfo info;
  std::vector<Operand> operands;
  std::variant<Launch, LibraryCall> work;
  bool joins_previous = false;  // As in Kernel.
};

// What steps are made with.
struct StepContext {
  Gpu& gpu;
  Jit& jit;
  NumberHistory* history = nullptr;
  Placement placement;
  Features features;
  bool asserts = false;  // A failed check stops the device, and no call waits to hear of it.
};

// Appends the steps of one kernel.
class StepWriter {
 public:
  StepWriter(const Kernel& kernel, const StepContext& context, std::vector<Buffer>& buffers,
             std::vector<Step>& steps)
      : kernel(kernel), context(context), steps(steps), slots_(kernel.slots), buffers_(buffers) {}

  // These give new slots.
  int32_t scratch(int64_t bytes);
  int32_t shifted(int32_t slot, int64_t bytes);

  const Place& place(int32_t slot) const { return slots_[slot]; }
  // Whether no step writes it.
  bool is_given(int32_t slot) const;
  Target target() const { return {slots_, context.gpu.multiprocessors}; }

  void launch(const Source& source);
  void launch(const Body& body);
  // The operands' places are filled in.
  void call(std::string_view library, std::vector<Step::Operand> operands, LibraryCall work);

  const Kernel& kernel;
  const StepContext& context;
  std::vector<Step>& steps;
  int siblings = 1;  // So many equal products, this one among them, will share a launch.

 private:
  KernelInfo next_info();

  bool has_steps_ = false;
  std::vector<Place> slots_;
  std::vector<Buffer>& buffers_;
};

// Adds the buffers of any scratch memory to the schedule, and takes out the checks that it asserts.
std::vector<Step> write_steps(Schedule& schedule, const StepContext& context);

// Whether a product is so large that a library is tried first.
bool is_for_library(const Extents& extents, DType dtype, const Features& features);

// `epilogue` is over the rows and the columns of the result, as a Kernel's is.
void write_matmul(StepWriter& writer, const Access& left, const Access& right,
                  const Body& epilogue);
void write_convolution(StepWriter& writer);
void write_attention(StepWriter& writer);
void write_recurrence(StepWriter& writer);
void write_scan(StepWriter& writer);
void write_sort(StepWriter& writer);
void write_scatter(StepWriter& writer);

}  // namespace glow::cuda
