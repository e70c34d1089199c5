// Prints the sum of a model's result, and names nothing of torch_glow's.
#include <ATen/ops/ones.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int /*argc*/, char** argv) {
  torch::jit::Module model = torch::jit::load(argv[1]);
  std::cout << model.forward({at::ones({2, 16})}).toTensor().sum().item<double>() << '\n';
}
