#pragma once

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace glow::fusion {

// For making tensors that outlive the current call, so that none of its modes may touch them.
class LastingMode {
  c10::InferenceMode inference_{false};
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, c10::default_excluded_set};
};

}  // namespace glow::fusion
