#include "fusion/device_list.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "backends/cuda/gpu.h"
#include "fusion/backends.h"
#include "torch_glow/report/wording.h"
#include "torch_glow/runtime/machine.h"
#include "torch_glow/runtime/typed_text.h"

namespace glow::fusion {
namespace {

constexpr std::string_view kAll = "all";
// Far more than any machine has cores, and few enough to list.
constexpr int64_t kMostDevices = 65536;

std::string there_are(int64_t count, std::string_view noun) {
  return (count == 1 ? "there is " : "there are ") + counted(count, noun);
}

int usable_gpus() { return backend_obstacle("CUDA").empty() ? cuda::gpu_count() : 0; }

int64_t device_count(const Settings& settings, std::string_view type) {
  return type == "cuda" ? usable_gpus() : settings.backend == "CUDA" ? 1 : settings.num_devices;
}

std::string_view type_of_bare_index(const Settings& settings) {
  const bool takes_gpus = settings.backend == "CUDA" || settings.backend == "Auto";
  return takes_gpus && usable_gpus() > 0 ? "cuda" : "cpu";
}

std::string gpus_here() {
  if (const std::string obstacle = backend_obstacle("CUDA"); !obstacle.empty())
    return text("there are 0 GPUs to use, since ", obstacle);
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return text(there_are(cuda::gpu_count(), "GPU"),
              visible != nullptr ? text(" under CUDA_VISIBLE_DEVICES=", visible) : "");
}

// The name of the one device that `typed` means, or else "cpu", "cuda" or "all".
std::string device_name(std::string_view typed, const Settings& settings) {
  std::string word = lower_case(trimmed(typed));
  if (word == kAll) return word;
  std::string_view type, digits = word;
  for (const std::string_view known : {"cpu", "cuda"}) {
    if (word != known && !word.starts_with(text(known, ':'))) continue;
    type = known;
    digits = word == known ? "0" : trimmed(digits.substr(known.size() + 1));
  }
  const std::optional<int> index = parse_number<int>(digits);
  if (!index) {
    reject(shown_name(typed), " is no device. Give an index, -1 for the last, a name such as ",
           "'cuda:1' or 'cpu:0', or 'all'.");
  }
  if (type.empty()) type = type_of_bare_index(settings);
  const int64_t count = device_count(settings, type);
  if (*index < -count || *index >= count) {
    reject("Device ", shown_name(word), " cannot be made available: ",
           type == "cuda" ? gpus_here() : there_are(count, "CPU device") + ", by num_devices", '.');
  }
  if (word == type) return word;
  return text(type, ':', *index < 0 ? *index + count : *index);
}

}  // namespace

void settle_devices(Settings& settings) {
  if (settings.num_devices > kMostDevices)
    reject("num_devices must be at most ", kMostDevices, ", not ", settings.num_devices);
  std::vector<std::string> names;
  for (const std::string& entry : settings.available_devices) {
    if (entry.empty()) device_name(entry, settings);
    for (const auto& word : std::views::split(entry, ',')) {
      std::string name = device_name({word.begin(), word.end()}, settings);
      if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
    }
  }
  if (std::ranges::count(names, kAll) > 0) names = {std::string(kAll)};
  settings.available_devices = std::move(names);
  if (settings.backend != "CUDA") return;
  const auto listed = listed_devices(settings, "cuda");
  if (settings.num_devices > (listed ? std::ssize(*listed) : usable_gpus())) {
    reject("num_devices is ", settings.num_devices, " for the CUDA backend, but ",
           listed ? there_are(std::ssize(*listed), "GPU") + " among the available devices"
                  : gpus_here(),
           '.');
  }
}

std::optional<std::vector<int>> listed_devices(const Settings& settings, std::string_view type) {
  if (settings.available_devices.empty()) return std::nullopt;
  std::vector<int> indices;
  for (const std::string_view name : settings.available_devices) {
    if (name == kAll || name == type) return std::nullopt;
    if (name.starts_with(type))
      indices.push_back(parse_number<int>(name.substr(type.size() + 1)).value());
  }
  return indices;
}

int64_t available_cpu_devices(const Settings& settings) {
  int64_t count = 0;
  for (const std::string_view name : settings.available_devices) {
    if (name == "cpu") return settings.num_devices;
    count += name.starts_with("cpu:");
  }
  return count > 0 ? count : settings.num_devices;
}

std::vector<int> available_indices(const Settings& settings) {
  std::string_view type = type_of_bare_index(settings);
  if (listed_devices(settings, type) == std::vector<int>{}) type = type == "cpu" ? "cuda" : "cpu";
  if (auto listed = listed_devices(settings, type)) return *listed;
  std::vector<int> all(device_count(settings, type));
  std::iota(all.begin(), all.end(), 0);
  return all;
}

std::vector<DeviceInfo> list_devices(const Settings& settings) {
  const MachineStatus machine = machine_status();
  std::vector<DeviceInfo> devices;
  for (int64_t i = 0; i < device_count(settings, "cpu"); ++i)
    devices.push_back({"cpu", i, machine.processor, machine.free_bytes, machine.total_bytes});
  for (int i = 0, count = usable_gpus(); i < count; ++i) {
    const auto [model, free, total] = cuda::gpu_status(i);
    devices.push_back({"cuda", i, model, static_cast<int64_t>(free), static_cast<int64_t>(total)});
  }
  return devices;
}

}  // namespace glow::fusion
