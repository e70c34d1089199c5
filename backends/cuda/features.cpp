#include "backends/cuda/features.h"

#include <cstdlib>
#include <map>

#include "torch_glow/runtime/typed_text.h"

namespace glow::cuda {

Features Features::from_environment() {
  Features features;
  const std::map<std::string, bool*> switches{
      {"graphs", &features.graphs},   {"branches", &features.branches},
      {"overlap", &features.overlap}, {"libraries", &features.libraries},
      {"tiles", &features.tiles},     {"clusters", &features.clusters}};
  const char* list = std::getenv("TORCH_GLOW_CUDA_OFF");
  std::istringstream names(list != nullptr ? list : "");
  for (std::string name; std::getline(names, name, ',');) {
    const auto found = switches.find(name);
    if (found == switches.end()) {
      std::string valid;
      for (const auto& entry : switches) valid += text(' ', entry.first);
      reject("TORCH_GLOW_CUDA_OFF has '", name, "', which is none of:", valid);
    }
    *found->second = false;
  }
  return features;
}

}  // namespace glow::cuda
