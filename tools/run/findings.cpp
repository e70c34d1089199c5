#include "tools/run/findings.h"

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

namespace glow::run {
namespace {

using Json = nlohmann::ordered_json;

// A path need not be UTF-8, and JSON must.
void print_json(const Json& value) {
  std::cout << value.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

Json json_of(const std::vector<Leaf>& leaves) {
  Json list = Json::array();
  for (const Leaf& leaf : leaves) {
    list.push_back({{"name", leaf.name}, {"type", leaf.type}});
    if (leaf.shape) list.back()["shape"] = *leaf.shape;
  }
  return list;
}

Json json_of(const Timing& timing) {
  return {{"calls", timing.calls},
          {"median_ms", timing.median_ms},
          {"p90_ms", timing.p90_ms},
          {"min_ms", timing.min_ms},
          {"calls_per_second", timing.calls_per_second}};
}

Json json_of(const Settings& settings) {
  Json object;
#define GLOW_WRITE(type, name, ...) object[#name] = settings.name;
  GLOW_SETTINGS(GLOW_WRITE)
#undef GLOW_WRITE
  return object;
}

double speedup(const Timings& timing) {
  return timing.glow.calls_per_second / timing.torchscript.calls_per_second;
}

Json json_of(const Findings& found) {
  Json all = {{"model", found.model},
              {"method", found.method},
              {"settings", json_of(found.settings)},
              {"threads", found.threads},
              {"inputs", json_of(found.inputs)},
              {"outputs", json_of(found.outputs)},
              {"first_call_ms", found.first_call_ms},
              {"stats", found.stats}};
  if (found.comparison) {
    all["comparison"] = {{"agrees", found.agrees()}, {"values", Json::array()}};
    for (const Difference& value : *found.comparison) {
      all["comparison"]["values"].push_back({{"name", value.name},
                                             {"agrees", value.agrees},
                                             {"largest_error", value.largest_error},
                                             {"summary", value.summary}});
    }
  }
  if (found.timing) {
    all["timing"] = {{"clients", found.timing->clients},
                     {"glow", json_of(found.timing->glow)},
                     {"torchscript", json_of(found.timing->torchscript)},
                     {"speedup", speedup(*found.timing)}};
  }
  if (found.explanation) all["explanation"] = Json::parse(found.explanation->json);
  if (found.profile) all["profile"] = Json::parse(found.profile->json);
  return all;
}

void print_leaves(const char* title, const std::vector<Leaf>& leaves) {
  std::cout << title << '\n';
  for (const Leaf& leaf : leaves) {
    std::cout << "  " << leaf.name << ": " << leaf.type;
    if (leaf.shape) std::cout << Json(*leaf.shape);
    std::cout << '\n';
  }
}

void print_timings(const Timings& timing) {
  const auto row = [](const char* title, const auto&... cells) {
    std::cout << "  " << std::left << std::setw(12) << title << std::right;
    ((std::cout << std::setw(12) << cells), ...) << '\n';
  };
  const auto figures = [&](const char* title, const Timing& of) {
    row(title, of.median_ms, of.p90_ms, of.min_ms, of.calls_per_second);
  };
  std::cout << "\nTime, with " << timing.clients
            << (timing.clients == 1 ? " client\n" : " clients\n") << std::setprecision(4);
  row("", "median ms", "p90 ms", "min ms", "calls/s");
  figures("torch_glow", timing.glow);
  figures("TorchScript", timing.torchscript);
  std::cout << "  " << std::setprecision(2) << speedup(timing) << " times as many calls\n";
}

void print_text(const Findings& found) {
  print_leaves("Inputs", found.inputs);
  print_leaves("Outputs", found.outputs);
  std::cout << std::fixed << std::setprecision(1) << "First call: " << found.first_call_ms
            << " ms. Group calls: " << found.stats.at("compiled_runs") << " compiled, "
            << found.stats.at("fallback_runs")
            << " run by PyTorch. Backend: " << found.settings.backend
            << ". Threads: " << found.threads << ".\n";
  if (found.comparison) {
    std::cout << "\nThe results " << (found.agrees() ? "agree with" : "DIFFER from")
              << " PyTorch's\n";
    for (const Difference& value : *found.comparison) {
      std::cout << "  " << value.name << ": " << value.summary << '\n';
    }
  }
  if (found.timing) print_timings(*found.timing);
  for (const auto& part : {found.explanation, found.profile}) {
    if (part) std::cout << '\n' << part->text << (part->text.ends_with('\n') ? "" : "\n");
  }
}

// TorchScript gives the cause after a traceback for each interpreter that it passed through. This
// keeps the cause, and then the innermost place in the user's own code.
std::string cause_first(const std::string& message) {
  const size_t trace = message.rfind("Traceback of TorchScript");
  const size_t mark = message.find("Error: ", trace);
  if (mark == std::string::npos) return message;
  const size_t cause = message.rfind('\n', mark) + 1, frames = message.find('\n', trace) + 1;
  if (cause < frames) return message;
  const auto lines = [&](size_t start, size_t end) {
    return message.substr(start, message.find_last_not_of('\n', end - 1) + 1 - start);
  };
  return lines(cause, message.size()) + (cause > frames ? '\n' + lines(trace, cause) : "");
}

}  // namespace

bool Findings::agrees() const {
  return !comparison || std::ranges::all_of(*comparison, &Difference::agrees);
}

void print(const Findings& findings, bool as_json) {
  if (as_json) return print_json(json_of(findings));
  print_text(findings);
}

void print_error(const std::string& what, Exit code, bool as_json) {
  const std::string message = cause_first(what);
  std::cerr << "glow-run: " << message << '\n';
  if (as_json) print_json({{"error", message}, {"exit_code", static_cast<int>(code)}});
}

}  // namespace glow::run
