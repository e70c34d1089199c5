#pragma once

#include "torch_glow/runtime/settings.h"

namespace glow::fusion::fx {

// The settings that one model keeps, whatever the current ones are.
struct Overrides {
  struct Chosen {
#define GLOW_FLAG(type, name, ...) bool name = false;
    GLOW_SETTINGS(GLOW_FLAG)
#undef GLOW_FLAG
    bool operator==(const Chosen&) const = default;
  };

  SharedSettings applied() const {
    if (pinned) return pinned;
    SharedSettings current = current_settings();
    if (chosen == Chosen()) return current;
    auto settings = std::make_shared<Settings>(*current);
#define GLOW_APPLY(type, name, ...) \
  if (chosen.name) settings->name = values.name;
    GLOW_SETTINGS(GLOW_APPLY)
#undef GLOW_APPLY
    return settings;
  }

  Chosen chosen;
  Settings values;
  SharedSettings pinned;  // The values, if all are chosen. It saves a call their copy.
};

}  // namespace glow::fusion::fx
