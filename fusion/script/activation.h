#pragma once

#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

// Makes these the current settings. Turning fusion on hooks the pass into TorchScript's executor,
// and turning it off puts back all that this changed. Callers take turns.
void apply_settings(Settings settings);

}  // namespace glow::fusion
