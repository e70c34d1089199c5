#include "fusion/inspect/reproducer.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <atomic>
#include <iomanip>

#include "torch_glow/ir/error.h"
#include "torch_glow/report/files.h"
#include "torch_glow/report/wording.h"

namespace glow::fusion {
namespace {

// For one process. One fault often shows in many groups.
constexpr int64_t kMostReproducers = 8, kMostReproducerBytes = 1 << 30;
std::atomic<int64_t> reproducers = 0, reproducer_bytes = 0;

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
  std::string engine = c10::toString(at::globalContext().qEngine());
  for (char& letter : engine) letter = static_cast<char>(std::tolower(letter));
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
  decline_unless(reproducer_bytes + bytes <= kMostReproducerBytes, "its tensors take ",
                 scaled(static_cast<double>(bytes), "B"), ", and a process writes at most 1 GiB");
  decline_unless(++reproducers <= kMostReproducers, "a process writes at most ", kMostReproducers);
  reproducer_bytes += bytes;
  // Named for the node, so that a program which is run again replaces what it wrote.
  const std::string facts = facts_of(culprit, node, settings);
  const size_t mark = std::hash<std::string>()(text(facts, culprit.origin, ' ', bytes));
  const std::filesystem::path folder =
      debug_folder() / text("difference-", std::hex, std::setw(8), std::setfill('0'), mark >> 32);
  culprit.excerpt.save(folder / "model.pt", folder / "inputs.pt");
  write_file(folder / "reproduce.py", text(kProgramStart, facts, kProgramEnd));
  return folder / "reproduce.py";
}

}  // namespace glow::fusion
