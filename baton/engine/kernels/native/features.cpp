// Finds out which instruction sets the processor has. `Feature` in native_library.py has the same bits.
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "simd.h"

enum Feature { AVX2 = 1, AVX512 = 2, AVX_VNNI = 4, AVX512_VNNI = 8, AVX512_BF16 = 16, ARM_DOT = 32, AMD = 64 };

extern "C" __attribute__((visibility("default"))) int baton_features() {
  int features = 0;
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  unsigned more = 0, unused;
  __get_cpuid_count(7, 1, &more, &unused, &unused, &unused);
  features = AVX2 | (more & 1 << 4 ? AVX_VNNI : 0) | (__builtin_cpu_is("amd") ? AMD : 0);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))
    features |= AVX512 | (__builtin_cpu_supports("avx512vnni") ? AVX512_VNNI : 0) | (more & 1 << 5 ? AVX512_BF16 : 0);
#elif defined(__APPLE__)
  int has_dot = 0;
  size_t size = sizeof has_dot;
  if (!sysctlbyname("hw.optional.arm.FEAT_DotProd", &has_dot, &size, nullptr, 0) && has_dot) features = ARM_DOT;
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) features = ARM_DOT;
#endif
  return BATON_DOT_PRODUCTS ? features : features & (AVX2 | AVX512);
}
