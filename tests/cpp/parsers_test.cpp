// Mutated inputs for the parsers that need no PyTorch. With --gtest_shuffle, each repetition has
// other ones.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "library/plain_pickle.h"
#include "tools/run/input_spec.h"

namespace glow {
namespace {

using namespace std::string_literals;

// Calls `parse` on texts that are spliced from the samples, of which it must accept some and may
// refuse others with a `Refusal`.
template <typename Refusal, typename Parse>
void fuzz(const std::vector<std::string>& samples, Parse parse) {
  std::mt19937 engine(::testing::UnitTest::GetInstance()->random_seed());
  constexpr int kTexts = 20'000;
  int accepted = 0;
  for (int i = 0; i < kTexts; ++i) {
    std::string text = samples[engine() % samples.size()];
    for (auto edits = 1 + engine() % 3; edits > 0; --edits) {
      const std::string& other = samples[engine() % samples.size()];
      const std::string piece = engine() % 3 == 0
                                    ? std::string(1, static_cast<char>(engine()))
                                    : other.substr(engine() % other.size(), engine() % 12);
      text.replace(engine() % (text.size() + 1), engine() % 4, piece);
    }
    // Without a terminator or spare room, ASan sees a read past the end.
    const std::vector<char> bytes(text.begin(), text.end());
    SCOPED_TRACE(text);
    try {
      parse(std::string_view(bytes.data(), bytes.size()));
      ++accepted;
    } catch (const Refusal& refusal) {
      EXPECT_STRNE(refusal.what(), "");
    }
  }
  EXPECT_GT(accepted, kTexts / 50);
  EXPECT_LT(accepted, kTexts);
}

TEST(Parsers, ShapesAreSoundOrRefused) {
  fuzz<std::invalid_argument>({"1x3x224x224", "ids=[1, 128]:torch.int64:0..999", "[]",
                               "(8,):half:-1.5..2e300", "4294967296×2147483647:0..inf"},
                              [](std::string_view text) {
                                const run::InputSpec spec = run::parse_input_spec(text);
                                int64_t count = 1;
                                for (const int64_t size : spec.sizes) {
                                  EXPECT_GE(size, 0);
                                  EXPECT_FALSE(__builtin_mul_overflow(count, size, &count));
                                }
                                if (!spec.range) return;
                                EXPECT_LE(spec.range->low, spec.range->high);
                                EXPECT_TRUE(std::isfinite(spec.range->high - spec.range->low));
                              });
}

TEST(Parsers, PicklesAreRewrittenOrRefused) {
  const std::string state_dict =
      "\x80\x02"
      "ccollections\nOrderedDict\nq\0)Rq\1X\1\0\0\0wq\2\x8a\5\0\0\0\0\1s}q\3"
      "X\x09\0\0\0_metadataq\4h\0)Rq\5h\2}K\1M\1\1sssb."s;
  const std::string numbers = "\x80\x02(J\1\0\0\0G?\xf0\0\0\0\0\0\0\x8a\0r\1\1\0\0j\1\1\0\0t."s;
  fuzz<std::runtime_error>({state_dict, numbers}, [](std::string_view text) {
    EXPECT_TRUE(torch_glow::plain_pickle(text).ends_with('.'));
  });
}

}  // namespace
}  // namespace glow
