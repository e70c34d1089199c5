#include "fusion/saved/archive.h"

#include <ATen/core/grad_mode.h>

#include <map>

#include "fusion/saved/module.h"
#include "fusion/saved/settings.h"
#include "fusion/translation.h"
#include "torch_glow/ir/error.h"

namespace glow::fusion {
namespace {

bool needs_gradient(const IValue& value) {
  if (value.isTensor()) return value.toTensor().defined() && value.toTensor().requires_grad();
  if (value.isTuple()) return std::ranges::any_of(value.toTupleRef().elements(), needs_gradient);
  if (value.isList()) return std::ranges::any_of(value.toListRef(), needs_gradient);
  if (!value.isGenericDict()) return false;
  for (const auto& entry : value.toGenericDict()) {
    if (needs_gradient(entry.value())) return true;
  }
  return false;
}

[[noreturn]] void refuse_call(const std::vector<std::string>& causes) {
  std::string list;
  for (auto cause = causes.begin(); cause != causes.end(); ++cause) {
    if (!cause->empty() && std::find(causes.begin(), cause, *cause) == cause)
      list += "\n- " + *cause;
  }
  TORCH_CHECK(false, "No graph that was saved with this lowered module can run this call:", list,
              "\nIf the call is right, make one like it before the module is saved.");
}

// The interpreter puts a traceback in front of it.
std::string bare_message(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  std::string message = own ? own->what_without_backtrace() : error.what();
  constexpr std::string_view kLabel = "RuntimeError: ";
  if (const size_t at = message.rfind(kLabel); at != std::string::npos)
    message.erase(0, at + kLabel.size());
  return message.erase(message.find_last_not_of('\n') + 1);
}

// It is the first thing in a saved archive, so it is read before anything that may have changed.
struct Format : torch::CustomClassHolder {};

const auto format_class =
    torch::class_<Format>("torch_glow", "Format")
        .def_pickle([](const c10::intrusive_ptr<Format>&) { return Archive::kFormat; },
                    [](int64_t format) {
                      TORCH_CHECK(format <= Archive::kFormat,
                                  "This lowered module was saved in format ", format,
                                  ", and this torch_glow reads formats up to ", Archive::kFormat,
                                  ". Upgrade torch_glow.");
                      return c10::make_intrusive<Format>();
                    });

const auto archive_class =
    torch::class_<Archive>("torch_glow", "Archive")
        .def("call",
             [](const c10::intrusive_ptr<Archive>& self, int64_t method, const IValue& arguments,
                const IValue& state) { return self->call(method, arguments, state); })
        .def_pickle(
            [](const c10::intrusive_ptr<Archive>& self) {
              return tuple_of({c10::make_intrusive<Format>(), self->contents()});
            },
            [](const IValue& saved) {
              auto archive = c10::make_intrusive<Archive>(items_of(saved).at(1).toGenericDict());
              if (!DeferredChecks::are_active()) archive->check_settings();
              return archive;
            });

}  // namespace

Archive::Archive(const Record& contents) : contents_(contents) {
  const jit::Module graphs = field(contents_, "graphs").toModule();
  for (const IValue& item : items_of(field(contents_, "methods"))) {
    const Record record = item.toGenericDict();
    Method& method = methods_.emplace_back();
    method.parameters = field(record, "parameters").to<std::vector<std::string>>();
    for (const IValue& variant : items_of(field(record, "variants")))
      method.variants.emplace_back(graphs, variant.toGenericDict());
  }
}

void Archive::check_settings() const {
  for (const Method& method : methods_) {
    for (const Variant& variant : method.variants) {
      if (const auto settings = variant.settings()) usable_settings(*settings);
    }
  }
}

IValue Archive::call(int64_t number, const IValue& arguments, const IValue& state) const {
  TORCH_CHECK(!at::GradMode::is_enabled() || !needs_gradient(arguments),
              "A lowered module is for inference, and an input requires a gradient. "
              "Detach the input, or call the module inside torch.no_grad().");
  const auto span_of = [](const IValue& tuple) {
    const auto& items = tuple.toTupleRef().elements();
    return std::span(items.begin(), items.end());
  };
  const Method& method = methods_.at(number);
  const size_t count = method.variants.size(), first = method.recent.load();
  std::map<size_t, std::string> failures;
  for (size_t turn = 0; turn < count; ++turn) {
    const size_t place = (first + turn) % count;
    const Variant& variant = method.variants[place];
    CallValues inputs;
    if (!variant.accepts(span_of(arguments), span_of(state), inputs)) continue;
    if (!variant.is_captured()) return variant.run(inputs);
    try {
      IValue result = variant.run(inputs);
      if (turn > 0 && !method.variants.front().is_for_some_shapes()) method.recent = place;
      return result;
    } catch (const InternalError&) {
      throw;
    } catch (const std::exception& error) {
      // An operator may fail on the way to a guard, and another capture may still hold.
      failures[place] = bare_message(error);
    }
  }
  std::vector<std::string> causes(count);
  for (size_t place = 0; place < count; ++place) {
    const Variant& variant = method.variants[place];
    std::string& cause = causes[place];
    CallValues inputs;
    if (!variant.accepts(span_of(arguments), span_of(state), inputs, &method.parameters, &cause))
      continue;
    cause =
        failures[place] == GuardFailed::kMessage ? variant.failed_guard(inputs) : failures[place];
  }
  refuse_call(causes);
}

}  // namespace glow::fusion
