/* Definitions that the C files share. The files are compiled once for each instruction level in
 * build.py. They contain plain loops that the compiler vectorizes, and do not use Python's API. */

#include <float.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if FLT_EVAL_METHOD == 2
#error "x87 arithmetic would round twice"
#endif

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline)) /* inlining would only slow the build */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define EACH(i, n) for (ptrdiff_t i = 0; i < (n); i++)

/* A tensor in a memory-mapped file may start at any byte, so these types need no alignment. */
#define ANY_ADDRESS __attribute__((aligned(1), may_alias))
typedef uint16_t u16 ANY_ADDRESS;
typedef uint32_t u32 ANY_ADDRESS;
typedef uint64_t u64 ANY_ADDRESS;
typedef float f32 ANY_ADDRESS;
typedef double f64 ANY_ADDRESS;

/* Prefetch bytes that are needed soon, because the hardware prefetcher stops at each page
 * boundary. Prefetching past the end of a buffer is harmless. */
INLINE void prefetch(const void *start, ptrdiff_t offset, ptrdiff_t bytes) {
    for (ptrdiff_t at = offset; at < offset + bytes; at += 64)
        __builtin_prefetch((const void *)((uintptr_t)start + at));
}

INLINE void prefetch_ahead(const void *start, ptrdiff_t bytes) { prefetch(start, 2048, bytes); }
