// The C++ interface, on the files that tests/saved_files.py wrote into the working directory.
#include <gtest/gtest.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch_glow/torch_glow.h>

#include <future>

namespace {

using torch::jit::Module;
using torch_glow::load;
using torch_glow::load_values;
using torch_glow::ScopedSettings;
using torch_glow::Settings;

class Package : public testing::Test {
 protected:
  // Whether a backend ran the call, and nothing fell back.
  static testing::AssertionResult compiles(Module& module, const at::Tensor& input,
                                           const at::Tensor& wanted, double tolerance = 1e-5) {
    const auto before = torch_glow::stats();
    const at::Tensor result = module.forward({input}).toTensor();
    const auto growth = [&](const char* name) {
      return torch_glow::stats().at(name) - before.at(name);
    };
    if (growth("compiled_runs") == 0 || growth("fallback_runs") != 0) {
      return testing::AssertionFailure() << "PyTorch ran it";
    }
    return testing::AssertionResult(result.allclose(wanted, tolerance, tolerance))
           << "the result is off by " << result.sub(wanted).abs().max().item();
  }

  template <typename Error, typename Action>
  static testing::AssertionResult throws(const std::string& words, const Action& action) {
    try {
      action();
    } catch (const Error& error) {
      const std::string message = error.what();
      return testing::AssertionResult(message.find(words) != std::string::npos) << message;
    }
    return testing::AssertionFailure() << "nothing was thrown";
  }

  static at::Tensor tensor(const char* file) { return load_values(file).toTensor(); }

  const at::NoGradGuard no_gradients;
  const ScopedSettings defaults{Settings()};
  const at::Tensor x = tensor("x.pt"), expected = tensor("expected.pt");
};

TEST_F(Package, DropoutSavedInTrainingModeFollowsEval) {
  torch_glow::enable_fusion();
  Module module = torch::jit::load("training.pt");
  ASSERT_TRUE(module.is_training());
  EXPECT_FALSE(module.forward({x}).toTensor().allclose(expected, 1e-3, 1e-3));
  module.eval();
  EXPECT_TRUE(compiles(module, x, expected));
  Module lowered = torch_glow::lower(module);
  module.train();
  EXPECT_FALSE(module.forward({x}).toTensor().allclose(expected, 1e-3, 1e-3));
  EXPECT_TRUE(compiles(lowered, x, expected));
}

TEST_F(Package, LoweredModuleRunsWithFusionOffOnOtherShapes) {
  Module module = torch::jit::load("lowered.pt");
  EXPECT_TRUE(compiles(module, x, expected));
  EXPECT_TRUE(compiles(module, x.slice(0, 0, 3), expected.slice(0, 0, 3)));
}

TEST_F(Package, LoweringTakesASnapshotThatCanBeSaved) {
  Module module = load("traced.pt");
  Module lowered = torch_glow::lower(module, {.backend = "Interpreter", .convert_to_fp16 = true});
  for (const at::Tensor& weight : module.parameters()) weight.zero_();
  lowered.save("from_cpp.pt");
  Module loaded = load("from_cpp.pt");
  EXPECT_TRUE(compiles(lowered, x, expected, 1e-2));
  EXPECT_TRUE(compiles(loaded, x, lowered.forward({x}).toTensor(), 0));
  EXPECT_FALSE(loaded.forward({x}).toTensor().allclose(expected, 1e-6, 1e-6));
}

TEST_F(Package, ALoweredSubmoduleKeepsItsSettings) {
  Module module = load("around.pt");
  const at::Tensor rounded = module.forward({x}).toTensor();
  ASSERT_FALSE(rounded.allclose(expected, 1e-6, 1e-6));
  Module lowered = torch_glow::lower(module, {.backend = "Interpreter"});
  EXPECT_TRUE(compiles(lowered, x, rounded, 0));
}

TEST_F(Package, ThreadsShareALoweredModule) {
  Module module = torch_glow::lower(load("traced.pt"), {.num_devices = 4});
  std::vector<std::future<bool>> clients;
  for (int rows = 1; rows <= 4; ++rows) {
    clients.push_back(std::async(std::launch::async, [&, rows] {
      return static_cast<bool>(compiles(module, x.slice(0, 0, rows), expected.slice(0, 0, rows)));
    }));
  }
  for (auto& client : clients) EXPECT_TRUE(client.get());
}

TEST_F(Package, ScopesNestAndRestoreAfterAnException) {
  const bool executor = torch::jit::getExecutorMode();
  Module module = load("traced.pt");
  try {
    const ScopedSettings outer({.fusion = true, .backend = "Interpreter"});
    {
      Settings settings = torch_glow::get_settings();
      settings.blocklist = {"aten::relu"};
      const ScopedSettings inner(settings);
      EXPECT_EQ(torch_glow::get_settings().backend, "Interpreter");
    }
    EXPECT_TRUE(torch_glow::get_settings().blocklist.empty());
    EXPECT_TRUE(compiles(module, x, expected));
    throw std::runtime_error("leave");
  } catch (const std::runtime_error&) {
    EXPECT_EQ(torch_glow::get_settings().backend, "Auto");
  }
  EXPECT_EQ(torch::jit::getExecutorMode(), executor);
  EXPECT_FALSE(compiles(module, x, expected));
}

TEST_F(Package, BadSettingsAreExplainedAndChangeNothing) {
  const std::pair<Settings, std::string> cases[] = {
      {{.fusion = true, .backend = "TPU"}, "Auto, Interpreter"},
      {{.fusion = true, .num_devices = 0}, "at least 1"},
      {{.fusion = true, .blocklist = {"aten::reul"}}, "Did you mean 'aten::relu'?"},
  };
  const Module module = load("traced.pt");
  for (const auto& [settings, words] : cases) {
    EXPECT_TRUE(throws<std::invalid_argument>(words, [&] { const ScopedSettings s(settings); }));
    EXPECT_TRUE(throws<std::invalid_argument>(words, [&] { torch_glow::lower(module, settings); }));
    EXPECT_FALSE(torch_glow::get_settings().fusion);
  }
}

TEST_F(Package, TupleOfTensors) {
  const auto tuple = load_values("tuple.pt").toTuple();
  ASSERT_EQ(tuple->size(), 2);
  EXPECT_TRUE(tuple->elements()[0].toTensor().equal(x));
  EXPECT_TRUE(tuple->elements()[1].toTensor().equal(x.t().slice(0, 1)));
}

TEST_F(Package, StateDictReachesAFusedModule) {
  torch_glow::enable_fusion();
  Module module = load("traced.pt");
  EXPECT_TRUE(compiles(module, x, expected));
  const auto state = load_values("state.pt").toGenericDict();
  ASSERT_EQ(state.size(), module.parameters().size());
  for (const auto& [name, weight] : module.named_parameters()) {
    weight.copy_(state.at(name).toTensor());
  }
  EXPECT_TRUE(compiles(module, x, tensor("expected_of_state.pt")));
}

TEST_F(Package, CheckpointWithNestedStateDicts) {
  const auto checkpoint = load_values("checkpoint.pt").toGenericDict();
  for (const char* name : {"model", "best"}) {
    const auto state = checkpoint.at(name).toGenericDict();
    EXPECT_EQ(state.size(), 4);
    EXPECT_EQ(state.begin()->key().toStringRef(), "0.weight");
  }
  EXPECT_EQ(checkpoint.at("version").toInt(), -(int64_t{1} << 40));
  EXPECT_EQ(checkpoint.at("tokens").toInt(), int64_t{1} << 33);
  EXPECT_TRUE(checkpoint.at("parameter").toTensor().equal(x));
  EXPECT_EQ(checkpoint.at("losses").toListRef()[0].toDouble(), 0.5);
}

TEST_F(Package, OldFormatIsNamed) {
  EXPECT_TRUE(throws<std::runtime_error>("old non-zip format", [] { load("old.pt"); }));
  EXPECT_TRUE(throws<std::runtime_error>("old non-zip format", [] { load_values("old.pt"); }));
}

TEST_F(Package, OtherWrongFilesAreNamed) {
  EXPECT_TRUE(throws<std::runtime_error>("state dict", [] { load("state.pt"); }));
  EXPECT_TRUE(throws<std::runtime_error>("truncated", [] { load("truncated.pt"); }));
  EXPECT_TRUE(throws<std::runtime_error>("it is a model", [] { load_values("traced.pt"); }));
  EXPECT_TRUE(throws<std::runtime_error>("Sequential", [] { load_values("module.pt"); }));
}

}  // namespace
