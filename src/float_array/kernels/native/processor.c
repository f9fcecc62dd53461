/* Returns how many of the instruction levels in build.py this CPU supports. Call it in the
 * portable library, which every CPU can run. */

#ifdef __x86_64__
#include <cpuid.h>

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* __builtin_cpu_supports would need a runtime library that not every compiler links. */
int count_levels(void) {
    unsigned a, b, c, d, saved; /* `saved` says which registers the operating system preserves */
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_F16C)) return 1;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, bit_AVX2) || !has_all(saved, 0x06))
        return 1;
    return 2 + (has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) && has_all(saved, 0xe6));
}
#else
int count_levels(void) { return 1; }
#endif
