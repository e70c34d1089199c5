// The emulator has to notice the faults that the other tests rely on it for.
#include "backends/cuda/codegen/source.h"
#include "backends/cuda/jit.h"
#include "tests/cpp/cuda_harness.h"

namespace glow::testing {
namespace {

// What the driver says to a kernel of 64 threads whose `p0` has 256 floats.
std::string outcome(std::string_view statements, unsigned threads = 64) {
  const cuda::Gpu& gpu = cuda::Gpu::at(0);
  const cuda::ContextScope scope(gpu);
  cuda::Source source;
  source.threads = 64;
  source.pointer(0, {DType::F32, true});
  source.line("const int me = threadIdx.x;\n", statements);
  cuda::Jit jit(gpu);
  const auto part = std::make_shared<const cuda::Part>(source.finish(nullptr));
  const auto function = jit.request(cuda::kernel_of({&part, 1}, 1));
  jit.compile(host());
  const auto memory = emulator::glow_devices()->allocate(0, 1024);
  void* address = memory.get();
  void* argument = static_cast<void*>(&address);
  const cuda::LaunchConfig config{{1, 1, 1}, {threads, 1, 1}};
  ::testing::internal::CaptureStderr();
  cuda::driver().cuLaunchKernelEx(&config, function->handle, &argument, nullptr);
  return ::testing::internal::GetCapturedStderr();
}

using Emulator = Emulated;

TEST_F(Emulator, NoticesFaults) {
  EXPECT_EQ(outcome("p0[me + 192] = 1;"), "");
  const auto notices = [](std::string_view fault, std::string_view code, unsigned threads = 64) {
    const std::string said = outcome(code, threads);
    EXPECT_NE(said.find(fault), std::string::npos) << code << " gives: " << said;
  };
  notices("beyond the limits", "p0[me + 192] = 1;", 96);
  notices("offset 1024 of an allocation of 1024", "p0[me + 193] = 1;");
  notices("misaligned", "*(Pack<float, 4>*)(p0 + me) = {{1, 2, 3, 4}};");
  notices(
      "barrier",
      "if (me < 32) { __syncthreads(); p0[me] = 1; } else { p0[me + 64] = 2; __syncthreads(); }");
  notices("not all lanes", "if (me % 32 < 20) p0[me] = exchange(me, 1);");
  notices("shared memory", "__shared__ float s[64]; s[me] = me; p0[me] = s[63 - me];");
  notices("shared memory", R"(__shared__ float s[64];
copy_vector<false, false>(s + me, [&](auto visit) { visit(p0 + me, true, 0); });
commit_copies();
__syncthreads();
wait_for_copies<0>();
p0[me + 64] = s[63 - me];)");
}

}  // namespace
}  // namespace glow::testing
