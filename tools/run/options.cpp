#include "tools/run/options.h"

#include <CLI/CLI.hpp>
#include <filesystem>

#include "fusion/backends.h"
#include "torch_glow/runtime/typed_text.h"

namespace glow::run {
namespace {

constexpr const char* kFooter = R"(Examples:
  glow-run resnet.pt --shape 1x3x224x224 --compare --time
  glow-run bert.pt --shape input_ids=1x128:int64:0..30521 --explain
  glow-run model.pt --inputs batch.pt --output result.pt

Exit codes:
  0  success
  1  --compare found a difference
  2  a bad argument or setting, or inputs that the method does not take
  3  a file cannot be read or written
  4  the model raised an error, or --strict met a fallback)";

std::string version() {
  return "glow-run " GLOW_VERSION "\nPyTorch " GLOW_TORCH_VERSION "\nBackends: " +
         CLI::detail::join(fusion::built_backends(), ", ");
}

std::string spelt_properly(const std::string& backend) {
  std::vector<std::string> names = fusion::built_backends();
  names.emplace_back("Auto");
  for (const std::string& name : names) {
    if (lower_case(name) == lower_case(backend)) return name;
  }
  return backend;
}

void refuse_overwriting(const Options& options) {
  reject_unless(!options.dot || options.dot != options.output, "--output and --dot name one file");
  for (const auto& written : {options.output, options.dot}) {
    for (const auto& read : {std::optional(options.model), options.inputs}) {
      std::error_code missing;
      if (written && read && std::filesystem::equivalent(*written, *read, missing)) {
        reject('\'', *written, "' is read, and would be overwritten");
      }
    }
  }
}

// Each use of the option takes one word, so that it never swallows the model's path.
CLI::Option* repeatable(CLI::Option* option) { return option->allow_extra_args(false); }

// CLI11 reads 010 as octal, and lets NaN through a range.
template <typename Number>
CLI::Validator within(Number least, Number most) {
  const auto complaint = [=](const std::string& typed) {
    std::istringstream in(typed);
    Number value{}, converted{};
    const bool is_right = in >> value && in.eof() && least <= value && value <= most &&
                          CLI::detail::lexical_cast(typed, converted) && converted == value;
    std::ostringstream out;
    if (!is_right) out << "'" << typed << "' is not a number from " << least << " to " << most;
    return out.str();
  };
  return {complaint, ""};
}

void add_inputs(CLI::App& app, Options& options) {
  app.option_defaults()->group("Inputs");
  CLI::Option* file = app.add_option("-i,--inputs", options.inputs,
                                     "From torch.save: a tensor, a tuple or list of arguments,\n"
                                     "or a dict of keyword arguments")
                          ->type_name("FILE");
  const auto read_shapes = [&](const std::vector<std::string>& shapes) {
    for (const std::string& shape : shapes) options.shapes.push_back(parse_input_spec(shape));
  };
  repeatable(app.add_option_function<std::vector<std::string>>(
                 "-s,--shape", read_shapes,
                 "A random tensor: [NAME=]SIZES[:DTYPE][:LOW..HIGH]. Give one\n"
                 "for each argument. Floats are normal; integers are 0 or 1.\n"
                 "Default: the shapes that the model was lowered with"))
      ->type_name("SPEC")
      ->excludes(file);
  app.add_option("--seed", options.seed, "For random inputs and the model's own draws (0)")
      ->type_name("N");
  app.add_option("--method", options.method, "The method to call (forward)")->type_name("NAME");
}

void add_settings(CLI::App& app, Options& options) {
  app.option_defaults()->group("Settings (a lowered model keeps its own, but for those given)");
  app.add_option("-b,--backend", options.backend, "Auto, Interpreter, CPU or CUDA")
      ->type_name("NAME")
      ->transform(spelt_properly);
  app.add_option("-n,--num-devices", options.num_devices,
                 "How many devices share the threads, or how many GPUs")
      ->type_name("N");
  repeatable(app.add_option("-d,--devices", options.devices,
                            "Which devices may be used: 0,1 or -1 or cuda:1 or all"))
      ->type_name("LIST");
  const auto read_blocklist = [&](const std::vector<std::string>& names) {
    options.blocklist.emplace();
    for (const std::string& typed : names) {
      if (const std::string_view name = trimmed(typed); !name.empty())
        options.blocklist->emplace_back(name);
    }
  };
  repeatable(app.add_option_function<std::vector<std::string>>(
                 "--blocklist", read_blocklist, "Operators for PyTorch: aten::add,aten::relu"))
      ->type_name("LIST")
      ->delimiter(',');
  app.add_flag_callback("--fp16", [&] { options.fp16 = true; }, "Turn on the three fp16 switches");
  app.add_flag_callback(
         "--no-fp16", [&] { options.fp16 = false; }, "Turn them off")
      ->excludes("--fp16");
  app.add_flag("--strict", options.strict, "Fail if a group is not compiled");
  app.add_option("-j,--threads", options.threads, "PyTorch's thread count")
      ->type_name("N")
      ->check(within(1, kMostThreads));
}

void add_actions(CLI::App& app, Options& options) {
  app.option_defaults()->group("Actions");
  CLI::Option* compare =
      app.add_flag("-c,--compare", options.compare, "Compare the results with PyTorch's");
  for (CLI::Option* tolerance :
       {app.add_option("--rtol", options.rtol, "Its relative tolerance (1e-4; with fp16, 2e-2)"),
        app.add_option("--atol", options.atol,
                       "Its absolute one (that share of the largest element)")}) {
    tolerance->type_name("X")->check(within(0.0, 1e30))->needs(compare);
  }
  CLI::Option* time = app.add_flag("-t,--time", options.time, "Time it, and plain TorchScript");
  app.add_option("--clients", options.clients, "Threads that call at once (one a device)")
      ->type_name("N")
      ->check(within(1, kMostThreads))
      ->needs(time);
  app.add_flag("-p,--profile", options.profile, "Time each kernel");
  app.add_option("--seconds", options.seconds, "How long each timing lasts (2)")
      ->type_name("X")
      ->check(within(0.0, 86400.0));
  app.add_flag("-e,--explain", options.explain, "List groups, kernels and what PyTorch runs");
  app.add_option("--dot", options.dot, "Write that as a Graphviz picture")->type_name("FILE");
  app.add_option("-o,--output", options.output, "Write the result, for torch.load")
      ->type_name("FILE");
  app.add_flag("--json", options.json, "Print one JSON object, also after an error");
}

}  // namespace

Settings Options::applied_to(Settings settings) const {
  if (backend) settings.backend = *backend;
  if (num_devices) settings.num_devices = *num_devices;
  if (blocklist) settings.blocklist = *blocklist;
  if (fp16) settings.convert_to_fp16 = settings.convert_fused_to_fp16 = settings.clip_fp16 = *fp16;
  settings.available_devices = devices;
  settings.strict |= strict;
  return settings;
}

bool parse_options(int argc, char** argv, Options& options) {
  CLI::App app("Runs a saved TorchScript model with torch_glow.", "glow-run");
  app.footer(kFooter);
  app.get_formatter()->column_width(28);
  app.set_version_flag("-V,--version", version);
  app.add_option("MODEL", options.model, "From torch.jit.save, lowered or not")
      ->type_name("")
      ->required();
  add_inputs(app, options);
  add_settings(app, options);
  add_actions(app, options);
  options.json = std::find(argv, argv + argc, std::string_view("--json")) != argv + argc;
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return false;
  } catch (const CLI::ParseError& error) {
    reject(error.what(), ". See glow-run --help.");
  }
  refuse_overwriting(options);
  return true;
}

}  // namespace glow::run
