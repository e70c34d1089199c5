// Which settings travel with a lowered module, and which belong to the process that runs it.
#pragma once

#include "fusion/saved/record.h"
#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

Record saved_settings(const Settings& settings);

// The saved ones, with the current debugging switches and devices. A name that is missing has its
// default, and one that is unknown is ignored.
Settings loaded_settings(const Record& saved);

// Throws if this build or this machine cannot follow them.
Settings usable_settings(const Settings& loaded);

}  // namespace glow::fusion
