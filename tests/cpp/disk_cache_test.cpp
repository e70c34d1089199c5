#include "torch_glow/runtime/disk_cache.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <functional>
#include <vector>

#include "torch_glow/runtime/build_id.h"

namespace glow {
namespace {

namespace fs = std::filesystem;

fs::path new_folder() {
  std::string pattern = fs::temp_directory_path() / "glow_cache_XXXXXX";
  return mkdtemp(pattern.data());
}

// No test of this program reads or writes the user's own cache.
class EmptyCache final : public ::testing::Environment {
  void SetUp() override { setenv("TORCH_GLOW_CACHE_DIR", (root_ = new_folder()).c_str(), 1); }
  void TearDown() override { fs::remove_all(root_); }

  fs::path root_;
};
const auto* const empty_cache = ::testing::AddGlobalTestEnvironment(new EmptyCache);

// Whether `work` returns true in each of several processes that run at once.
bool in_processes(int count, const std::function<bool(int)>& work) {
  std::vector<pid_t> children;
  for (int rank = 0; rank < count; ++rank) {
    if (children.emplace_back(fork()) == 0) _exit(work(rank) ? 0 : 1);
  }
  bool passed = true;
  for (const pid_t child : children) {
    int status = 1;
    passed &= waitpid(child, &status, 0) == child && status == 0;
  }
  return passed;
}

class DiskCacheTest : public ::testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }

  std::vector<fs::path> entries() const {
    std::vector<fs::path> paths;
    for (const auto& file : fs::directory_iterator(cache.folder())) {
      if (file.path().extension() == ".code") paths.push_back(file.path());
    }
    return paths;
  }

  int64_t stored_bytes() const {
    int64_t bytes = 0;
    for (const fs::path& entry : entries()) bytes += static_cast<int64_t>(fs::file_size(entry));
    return bytes;
  }

  static constexpr int64_t kBound = 512 << 10;
  const fs::path root = new_folder();
  const DiskCache cache{root / "not" / "there", kBound};
};

TEST_F(DiskCacheTest, GivesBackWhatWasStoredUnderTheSameKey) {
  const std::string bytes("a\0b", 3);
  EXPECT_EQ(cache.load("key"), std::nullopt);
  cache.store("key", bytes);
  cache.store("../empty", "");
  EXPECT_EQ(cache.load("key"), bytes);
  EXPECT_EQ(cache.load("../empty"), "");
  EXPECT_EQ(cache.load("ke"), std::nullopt);
  EXPECT_EQ(fs::status(cache.folder()).permissions(), fs::perms::owner_all);
}

TEST_F(DiskCacheTest, FollowsTheEnvironment) {
  EXPECT_TRUE(in_processes(1, [](int) {
    const auto is_in = [](const char* root) { return DiskCache().folder().parent_path() == root; };
    setenv("HOME", "/home", 1);
    setenv("XDG_CACHE_HOME", "/xdg", 1);
    setenv("TORCH_GLOW_CACHE_DIR", "/chosen", 1);
    return is_in("/chosen") && unsetenv("TORCH_GLOW_CACHE_DIR") == 0 && is_in("/xdg/torch_glow") &&
           unsetenv("XDG_CACHE_HOME") == 0 && is_in("/home/.cache/torch_glow") &&
           unsetenv("HOME") == 0 && DiskCache().folder().empty();
  }));
}

TEST_F(DiskCacheTest, MissesAfterAnyDamageAndThenMends) {
  cache.store("key", "some code");
  const fs::path entry = entries().at(0);
  const auto size = static_cast<int64_t>(fs::file_size(entry));
  std::string start(build_id().size(), '\0');
  std::ifstream(entry).read(start.data(), std::ssize(start));
  EXPECT_GE(start.size(), 8U);
  EXPECT_EQ(start, build_id());
  for (int64_t place = 0; place < size; ++place) {
    std::fstream file(entry);
    const int old = file.seekg(place).get();
    file.seekp(place).put(static_cast<char>(old ^ 1)).flush();
    EXPECT_EQ(cache.load("key"), std::nullopt) << "changed at " << place;
    cache.store("key", "some code");
    fs::resize_file(entry, place);
    EXPECT_EQ(cache.load("key"), std::nullopt) << "cut at " << place;
    cache.store("key", "some code");
    EXPECT_EQ(cache.load("key"), "some code");
  }
}

TEST_F(DiskCacheTest, MissesOnAnotherKeysFileAndOnWhatIsNoFile) {
  cache.store("one", "1");
  const fs::path one = entries().at(0);
  fs::rename(one, root / "one");
  cache.store("two", "2");
  fs::rename(entries().at(0), one);
  EXPECT_EQ(cache.load("one"), std::nullopt);
  fs::remove(one);
  fs::create_symlink(root / "one", one);
  EXPECT_EQ(cache.load("one"), std::nullopt);
  fs::remove(one);
  ASSERT_EQ(mkfifo(one.c_str(), S_IRWXU), 0);
  EXPECT_EQ(cache.load("one"), std::nullopt);
}

TEST_F(DiskCacheTest, TrustsNothingThatOthersMayWrite) {
  cache.store("key", "code");
  for (const fs::path& path : {cache.folder(), entries().at(0)}) {
    for (const fs::perms right : {fs::perms::group_write, fs::perms::others_write}) {
      fs::permissions(path, right, fs::perm_options::add);
      EXPECT_EQ(cache.load("key"), std::nullopt);
      fs::permissions(path, right, fs::perm_options::remove);
    }
    // Only root can give a file away.
    if (chown(path.c_str(), geteuid() + 1, getegid()) == 0) {
      EXPECT_EQ(cache.load("key"), std::nullopt);
      ASSERT_EQ(chown(path.c_str(), geteuid(), getegid()), 0);
    }
    EXPECT_EQ(cache.load("key"), "code");
  }
}

TEST_F(DiskCacheTest, DoesWithoutAPlaceOrRoomToWrite) {
  std::ofstream(root / "file") << "text";
  for (const DiskCache& useless : {DiskCache(root / "file"), DiskCache(fs::path())}) {
    useless.store("key", "code");
    EXPECT_EQ(useless.load("key"), std::nullopt);
  }
  cache.store("old", "code");
  EXPECT_TRUE(in_processes(1, [&](int) {
    const rlimit full{100, 100};
    if (signal(SIGXFSZ, SIG_IGN) == SIG_ERR || setrlimit(RLIMIT_FSIZE, &full) != 0) return false;
    cache.store("new", std::string(1000, 'x'));
    return !cache.load("new") && cache.load("old") == "code";
  }));
  EXPECT_EQ(entries().size(), 1U);
}

TEST_F(DiskCacheTest, StaysWithinItsBoundAndKeepsWhatIsInUse) {
  cache.store("used", "code");
  const fs::path used = entries().at(0);
  std::ofstream(cache.folder() / "notes.txt") << "not ours";
  for (int i = 0; i < 200; ++i) {
    fs::last_write_time(used, fs::file_time_type::clock::now() - std::chrono::hours(2));
    ASSERT_EQ(cache.load("used"), "code");
    cache.store(std::to_string(i), std::string(8000, 'x'));
    ASSERT_LE(stored_bytes(), kBound);
  }
  EXPECT_GT(stored_bytes(), kBound / 2);
  EXPECT_EQ(cache.load("0"), std::nullopt);
  EXPECT_NE(cache.load("199"), std::nullopt);
  EXPECT_TRUE(fs::exists(cache.folder() / "notes.txt"));
  cache.store("huge", std::string(kBound, 'x'));
  EXPECT_EQ(cache.load("huge"), std::nullopt);
}

TEST_F(DiskCacheTest, SurvivesProcessesThatAreKilledWhileTheyWrite) {
  const auto bytes_for = [](int key) { return std::string(8000, static_cast<char>(key)); };
  for (int round = 0; round < 40; ++round) {
    EXPECT_FALSE(in_processes(1, [&](int) {
      ualarm(200 + 37 * round, 0);
      for (int i = 0; true; ++i) cache.store(std::to_string(i % 4), bytes_for(i % 4));
      return true;
    }));
    for (int key = 0; key < 4; ++key)
      ASSERT_EQ(cache.load(std::to_string(key)).value_or(bytes_for(key)), bytes_for(key));
    cache.store("next", bytes_for(round));
    ASSERT_EQ(cache.load("next"), bytes_for(round));
  }
  EXPECT_LE(stored_bytes(), kBound);
}

TEST_F(DiskCacheTest, IsSharedByFourProcesses) {
  EXPECT_TRUE(in_processes(4, [&](int rank) {
    int hits = 0;
    for (int i = 0; i < 400; ++i) {
      const int number = (i * (rank + 1)) % 100;
      const std::string key = std::to_string(number), bytes(8000, static_cast<char>(number));
      cache.store(key, bytes);
      const std::optional<std::string> found = cache.load(key);
      if (found && *found != bytes) return false;
      hits += found.has_value();
    }
    return hits > 200;
  }));
  EXPECT_LE(stored_bytes(), kBound + kBound / 4);
}

}  // namespace
}  // namespace glow
