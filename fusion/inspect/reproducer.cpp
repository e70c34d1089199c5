#include "fusion/inspect/reproducer.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <iomanip>

#include "torch_glow/report/files.h"
#include "torch_glow/report/wording.h"
#include "torch_glow/runtime/typed_text.h"

namespace glow::fusion {
namespace {

// For the folder, and so for all processes. One fault often shows in many groups.
constexpr int64_t kMostReproducers = 8, kMostReproducerBytes = 1 << 30;
constexpr std::string_view kReproducerPrefix = "difference-";

constexpr std::string_view kProgramStart =
    R"("""Runs a part of a model with PyTorch and with torch_glow, and fails while the two differ."""

import sys
from pathlib import Path

import torch

import torch_glow

)";

constexpr std::string_view kProgramEnd = R"(

def load():
    folder = Path(__file__).parent
    with open(folder / "model.pt", "rb") as file:
        return torch_glow.jit.load(file), torch.load(folder / "inputs.pt")


def run(compiled):
    model, inputs = load()
    with torch.no_grad(), torch_glow.settings(fusion=compiled, **SETTINGS):
        if compiled and WEIGHTS_ARE_FROZEN:
            model = torch_glow.lower(model, inputs, SETTINGS["backend"])
        return [result for result in model(*inputs) if isinstance(result, torch.Tensor)]


torch.set_num_threads(THREADS)
torch.backends.quantized.engine = QUANTIZED_ENGINE
print(load()[0].code)
for ours, theirs in zip(run(compiled=True), run(compiled=False), strict=True):
    if difference := torch_glow.testing.difference(ours, theirs, fp16=ALLOWS_FOR_FP16):
        sys.exit(f"{NODE} differs from PyTorch: {difference}")
print(f"{NODE} agrees with PyTorch")
)";

// A Python string.
std::string literal(std::string_view words) { return text(std::quoted(printable(words))); }

std::string facts_of(const Culprit& culprit, const Operator& node, const Settings& settings) {
  const auto flag = [](bool value) { return value ? "True" : "False"; };
  const std::string engine = lower_case(c10::toString(at::globalContext().qEngine()));
  std::ostringstream out;
  out << "NODE = " << literal(name_of(node)) << "\nSETTINGS = dict("
      << "\n    backend=" << literal(settings.backend)
      << ",\n    convert_to_fp16=" << flag(settings.convert_to_fp16)
      << ",\n    convert_fused_to_fp16=" << flag(settings.convert_fused_to_fp16)
      << ",\n    clip_fp16=" << flag(settings.clip_fp16)
      << ",\n    num_devices=" << settings.num_devices
      << ",\n    saturate_host=" << flag(settings.saturate_host)
      << ",\n)\nWEIGHTS_ARE_FROZEN = " << flag(culprit.excerpt.is_frozen())
      << "\nALLOWS_FOR_FP16 = " << flag(culprit.tolerance.as_half)
      << "\nTHREADS = " << at::get_num_threads()
      << "\nQUANTIZED_ENGINE = " << literal(engine == "noqengine" ? "none" : engine) << '\n';
  return out.str();
}

// What `folder` holds now does not count, since it is replaced.
void expect_room(const std::filesystem::path& folder, int64_t bytes) {
  int64_t count = 1;
  std::error_code is_missing;
  for (const auto& other : std::filesystem::directory_iterator(folder.parent_path(), is_missing)) {
    if (other.path() == folder || !other.path().filename().string().starts_with(kReproducerPrefix))
      continue;
    ++count;
    for (const auto& file : std::filesystem::directory_iterator(other, is_missing))
      bytes += file.is_regular_file() ? static_cast<int64_t>(file.file_size()) : 0;
  }
  decline_unless(count <= kMostReproducers && bytes <= kMostReproducerBytes,
                 folder.parent_path().string(), " holds at most ", kMostReproducers,
                 " of them and ", kMostReproducerBytes >> 30, " GiB");
}

}  // namespace

Settings settings_to_reproduce(const Settings& settings) {
  return {.backend = settings.backend,
          .num_devices = settings.num_devices,
          .convert_to_fp16 = settings.convert_to_fp16,
          .convert_fused_to_fp16 = settings.convert_fused_to_fp16,
          .clip_fp16 = settings.clip_fp16,
          .saturate_host = settings.saturate_host};
}

std::filesystem::path write_reproducer(const Culprit& culprit, const Operator& node,
                                       const Settings& settings) {
  const int64_t bytes = culprit.excerpt.bytes();
  // Named for the node, so that a program which is run again replaces what it wrote.
  const std::string facts = facts_of(culprit, node, settings);
  const size_t mark = std::hash<std::string>()(text(facts, culprit.origin, ' ', bytes));
  const std::filesystem::path folder =
      debug_folder() /
      text(kReproducerPrefix, std::hex, std::setw(8), std::setfill('0'), mark >> 32);
  expect_room(folder, bytes);
  culprit.excerpt.save(folder / "model.pt", folder / "inputs.pt");
  write_file(folder / "reproduce.py", text(kProgramStart, facts, kProgramEnd));
  return folder / "reproduce.py";
}

}  // namespace glow::fusion
