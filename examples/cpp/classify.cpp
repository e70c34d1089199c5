// classify MODEL BATCH: prints the best class of each row of a tensor that torch.save wrote.
#include <torch_glow/torch_glow.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: classify MODEL BATCH");
  torch::jit::Module model = torch_glow::load(argv[1]);
  model.eval();
  torch::jit::Module fast = torch_glow::lower(model);

  const at::Tensor classes = fast.forward({torch_glow::load_values(argv[2])}).toTensor().argmax(1);
  for (int64_t row = 0; row < classes.size(0); ++row) std::cout << classes[row].item() << '\n';
  std::cout << "compiled runs: " << torch_glow::stats().at("compiled_runs") << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
