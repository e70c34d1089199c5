// All of the reports' JSON, since the library takes long to compile.
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "torch_glow/ir/error.h"
#include "torch_glow/report/profile.h"
#include "torch_glow/report/wording.h"

namespace glow {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Leftover, kind, reason, source, module)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ReportedKernel, name, method, result, operators, source, module,
                                   operations, bytes, estimated_cycles, producers, reads_input,
                                   writes_output)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CompiledGroup, backend, kinds, tensor_operators, kernels, calls)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Report, groups, leftovers)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Profile::Entry, group, kernel, calls, seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Profile, kernels, calls, seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Table::Column, heading, is_number)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Table::Block, repeats, rows)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Table, title, columns, blocks)

namespace {

using Json = nlohmann::json;

// A file's name need not be UTF-8.
std::string dumped(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

template <typename T>
T parsed(std::string_view json) {
  try {
    return Json::parse(json).get<T>();
  } catch (const Json::exception& error) {
    throw std::invalid_argument(text("This is no report of torch_glow's: ", error.what()));
  }
}

Json event_of(const std::string& name, const char* category, const auto& span) {
  using Microseconds = std::chrono::duration<double, std::micro>;
  return {{"ph", "X"},
          {"name", name},
          {"cat", category},
          {"pid", getpid()},
          {"tid", gettid()},
          {"ts", Microseconds(span.start.time_since_epoch()).count()},
          {"dur", Microseconds(span.end - span.start).count()}};
}

}  // namespace

std::string to_json(const Report& report) {
  Json json = report;
  json["fused_fraction"] = report.fused_fraction();
  for (size_t i = 0; i < report.groups.size(); ++i) {
    Json& kernels = json["groups"][i]["kernels"];
    for (size_t k = 0; k < kernels.size(); ++k)
      kernels[k]["purpose"] = purpose_of(report.groups[i].kernels[k]);
  }
  return dumped(json);
}

std::string to_json(const Profile& profile) {
  Json json = profile;
  for (size_t i = 0; i < profile.kernels.size(); ++i)
    json["kernels"][i]["kernel"]["purpose"] = purpose_of(profile.kernels[i].kernel);
  return dumped(json);
}

std::string to_json(const std::vector<Table>& tables) { return dumped(tables); }

Report report_from_json(std::string_view json) { return parsed<Report>(json); }
Profile profile_from_json(std::string_view json) { return parsed<Profile>(json); }

std::string to_trace_events(const TimedCall& call) {
  std::string events = dumped(event_of(group_name(call.group), "group", call));
  for (const TimedCall::Step& step : call.steps) {
    const ReportedKernel& kernel = *step.kernel;
    Json event = event_of(label_of(kernel), "kernel", step);
    event["args"] = {{"kernel", kernel.name},
                     {"source", kernel.source},
                     {"operations", kernel.operations},
                     {"bytes", kernel.bytes}};
    events += ",\n" + dumped(event);
  }
  return events;
}

}  // namespace glow
