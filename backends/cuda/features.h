#pragma once

namespace glow::cuda {

// What TORCH_GLOW_CUDA_OFF, a comma-separated list of these names, can take away from the plans
// that are compiled afterwards: to find a fault, or to see what each is worth.
struct Features {
  // Throws std::invalid_argument for an unknown name.
  static Features from_environment();

  bool graphs = true;     // Replay a call as a CUDA graph.
  bool branches = true;   // In a graph, a step waits only for those that it depends on.
  bool overlap = true;    // A kernel's blocks may start before the kernel before it has ended.
  bool libraries = true;  // cuBLASLt and cuDNN take large products.
  bool tiles = true;      // Generated kernels take the others, although a library could.
  bool clusters = true;   // Several blocks may share the depth of a product.
};

}  // namespace glow::cuda
