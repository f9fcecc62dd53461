/* What the C files share. They are compiled once for each level of instructions in build.py, and
 * hold plain loops that the compiler vectorizes. None of them knows of Python. */

#include <float.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if FLT_EVAL_METHOD == 2
#error "x87 arithmetic would round twice"
#endif

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline)) /* copies of these loops would only slow the build */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define EACH(i, n) for (ptrdiff_t i = 0; i < (n); i++)

/* The tensors of a mapped file may start at any byte. */
#define ANYWHERE __attribute__((aligned(1), may_alias))
typedef uint16_t u16 ANYWHERE;
typedef uint32_t u32 ANYWHERE;
typedef uint64_t u64 ANYWHERE;
typedef float f32 ANYWHERE;
typedef double f64 ANYWHERE;

/* Ask for bytes that are needed soon, since the processor's own guess stops at each page. They may
 * lie past the end, which is harmless. */
INLINE void prefetch(const void *start, ptrdiff_t offset, ptrdiff_t bytes) {
    for (ptrdiff_t at = offset; at < offset + bytes; at += 64)
        __builtin_prefetch((const void *)((uintptr_t)start + at));
}

INLINE void look_ahead(const void *start, ptrdiff_t bytes) { prefetch(start, 2048, bytes); }
