#pragma once

#include <string>
#include <string_view>

namespace torch_glow {

// Python's pickle of plain data, spelt with the instructions that LibTorch's reader knows: an
// OrderedDict becomes a dict and loses a state dict's `_metadata`, and a long integer gets eight
// bytes. Throws std::runtime_error if the pickle is cut short or of another protocol than 2.
std::string plain_pickle(std::string_view pickle);

}  // namespace torch_glow
