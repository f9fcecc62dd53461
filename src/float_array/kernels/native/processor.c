/* Returns how many of the instruction levels in build.py this CPU supports. Call it in the
 * portable library, which every CPU can run. */

#ifdef __x86_64__
#include <cpuid.h>

int count_levels(void) {
    unsigned a, b, c, d;
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_F16C))
        return 1;
    return 2 + (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl"));
}
#else
int count_levels(void) { return 1; }
#endif
