#include "fusion/checks.h"

#include <c10/util/StringUtil.h>
#include <torch/csrc/jit/frontend/edit_distance.h>

#include <algorithm>
#include <limits>
#include <set>

#include "fusion/backends.h"
#include "fusion/device_list.h"
#include "fusion/script/nodes.h"
#include "torch_glow/report/wording.h"
#include "torch_glow/runtime/typed_text.h"

namespace glow::fusion {
namespace {

std::string nearest_operator(std::string name, const std::vector<std::string>& known) {
  name = (name.find("::") == std::string::npos ? "aten::" : "") +
         lower_case(name.substr(0, kLongestName));
  const auto edits = [](const std::string& a, const std::string& b) {
    return jit::ComputeEditDistance(a.c_str(), b.c_str(), 2 * kLongestName);
  };
  const auto letters = [](std::string word) {
    std::ranges::sort(word);
    return word;
  };
  // The second term makes swapped letters a smaller slip than a wrong one.
  return std::ranges::min(known, {}, [&](const std::string& other) {
    return edits(name, other) + edits(letters(name), letters(other));
  });
}

}  // namespace

void check_backend(std::string_view name) {
  if (name == "Auto") return;
  const std::vector<std::string> built = built_backends();
  if (std::ranges::find(built, name) == built.end()) {
    const std::string problem =
        name == "CPU" ? "The CPU backend is not built" : "There is no backend " + shown_name(name);
    reject(problem, ". The backends built are Auto, ", c10::Join(", ", built), '.');
  }
  const std::string obstacle = backend_obstacle(name);
  reject_unless(obstacle.empty(), "The ", name, " backend cannot run here: ", obstacle, '.');
}

void check_operators(std::span<const std::string> names) {
  if (names.empty()) return;
  const std::vector<std::string> known = operator_names();
  for (const std::string& name : names) {
    if (std::ranges::binary_search(known, name)) continue;
    reject("No operator is named ", shown_name(name), ". Did you mean ",
           shown_name(nearest_operator(name, known)), '?');
  }
}

void check_count(std::string_view name, int64_t value, int64_t least) {
  reject_unless(least <= value && value <= std::numeric_limits<int32_t>::max(), name,
                " must be at least ", least, " and below 2**31, not ", value);
}

Settings checked_settings(Settings wanted, const Settings& good) {
  if (wanted.backend != good.backend) check_backend(wanted.backend);
  if (wanted.blocklist != good.blocklist) {
    check_operators(wanted.blocklist);
    std::set<std::string> seen;
    std::erase_if(wanted.blocklist,
                  [&](const std::string& name) { return !seen.insert(name).second; });
  }
  check_count("num_devices", wanted.num_devices, 1);
  check_count("min_fusion_group_size", wanted.min_fusion_group_size, 0);
  check_count("max_fusion_merge_size", wanted.max_fusion_merge_size, 0);
  check_count("fusion_start_index", wanted.fusion_start_index, -1);
  check_count("fusion_end_index", wanted.fusion_end_index, -1);
  settle_devices(wanted);
  return wanted;
}

}  // namespace glow::fusion
