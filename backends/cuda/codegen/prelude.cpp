#include "backends/cuda/codegen/prelude.h"

namespace glow::cuda {
namespace {

// Half types are held as their bits.
constexpr const char* kPrelude = R"cuda(
typedef unsigned char u8;
typedef signed char i8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
#define D __device__ __forceinline__
#define UNROLL _Pragma("unroll")

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };

template <class To, class From> D To bitcast(From x) {
  static_assert(sizeof(To) == sizeof(From), "");
  union { From from; To to; } both;
  both.from = x;
  return both.to;
}

D float from_f16(u16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
D u16 to_f16(float x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
D float from_bf16(u16 x) { return __uint_as_float((u32)x << 16); }
D u16 to_bf16(float x) { u16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
template <class T> D i32 to_i32(T x) { return x > -(T)0x1p31 && x < (T)0x1p31 ? (i32)x : -0x7fffffff - 1; }
template <class T> D i64 to_i64(T x) { return x > -(T)0x1p63 && x < (T)0x1p63 ? (i64)x : -0x7fffffffffffffffLL - 1; }

template <class T> D T least(T a, T b) { return a < b || a != a ? a : b; }
template <class T> D T greatest(T a, T b) { return a > b || a != a ? a : b; }
D float least(float a, float b) { float y; asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
D float greatest(float a, float b) { float y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }

// The value of the lane whose number differs from this one's by `mask`.
template <class T> D T exchange(T x, int mask) {
  if constexpr (sizeof(T) < 4) return (T)__shfl_xor_sync(~0u, (int)x, mask);
  else return __shfl_xor_sync(~0u, x, mask);
}

template <class Bits, class T, class Change> D void update(T* place, Change change) {
  Bits seen = *(volatile Bits*)place, expected;
  do {
    expected = seen;
    seen = atomicCAS((Bits*)place, expected, bitcast<Bits>(change(bitcast<T>(expected))));
  } while (seen != expected);
}

// Every thread starts here, so a kernel that has ended has also seen the end of those before it.
D void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
)cuda";

}  // namespace

std::string with_prelude(const std::string& definition) { return kPrelude + definition; }

}  // namespace glow::cuda
