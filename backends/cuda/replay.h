#pragma once

#include "backends/cuda/program.h"

namespace glow::cuda {

// Runs one program on one stream: plainly at first, and from the second call on as a CUDA graph.
//
// When an address changes, the generated kernels that use it get new arguments in the graph. A
// library's nodes cannot, so a library call whose addresses keep changing runs between two graphs.
class Replay {
 public:
  Replay(Gpu& gpu, const Program& program);

  // One thread calls at a time.
  void run(Program::Addresses addresses, Handle stream);

 private:
  struct Segment {
    size_t first = 0, end = 0;
    // Null for steps that are launched plainly. The nodes belong to the first.
    Owned graph{nullptr, nullptr}, executable{nullptr, nullptr};
  };

  // Notes the new addresses, and returns whether the graphs could be given them.
  bool follow(Program::Addresses addresses);
  void build();
  void capture(Segment& segment, const Features& features);
  void record(const Segment& segment, const Features& features, Handle stream);

  Gpu& gpu_;
  const Program& program_;
  std::vector<std::vector<size_t>> users_;  // For each base, its steps.
  std::vector<int> changes_;                // For each base, how often it has moved.
  std::vector<void*> addresses_;            // Those of the last call, and of the graphs.
  std::vector<Segment> segments_;
  // For each step in a graph: that graph, and the nodes that end the step.
  std::vector<Handle> executables_;
  std::vector<std::vector<Handle>> nodes_;
  std::vector<size_t> stale_;
  bool uses_graphs_;
};

}  // namespace glow::cuda
