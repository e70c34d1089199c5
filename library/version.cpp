// The dynamic linker takes whichever LibTorch it finds first, and PyTorch's C++ interface changes
// with every release.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/version.h>

#include <cstdio>
#include <cstdlib>

namespace torch_glow {
namespace {

// It runs before the library registers anything with PyTorch. A loader cannot be made to fail, and
// going on would corrupt memory.
[[gnu::constructor(101)]] void refuse_another_pytorch() {
  const uint64_t found = aoti_torch_abi_version();
  if (found == TORCH_ABI_VERSION) return;
  const auto part = [&](int shift) { return static_cast<int>((found >> shift) & 0xff); };
  std::fprintf(stderr,
               "torch_glow was built against PyTorch %s, but this program has loaded PyTorch "
               "%d.%d.%d. Check LD_LIBRARY_PATH, or rebuild torch_glow.\n",
               TORCH_VERSION, part(56), part(48), part(40));
  std::_Exit(EXIT_FAILURE);
}

}  // namespace
}  // namespace torch_glow
