/* An allocator for NumPy (NEP 49) that keeps a few freed buffers, since the system takes longer to
 * clear new pages than we take to fill them.
 *
 * NumPy frees a buffer when its last view is gone, so arrays own their data as usual, and no Python
 * code runs that a signal could interrupt. Nobody waits for the lock: who finds it taken, as a
 * forked child might, does without the cache. */

#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include "loops.h"
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { SLOTS = 64, MOST_BYTES = 256 << 20 };
enum { PAGE = 64 << 10, HUGE_PAGE = 2 << 20 }; /* the first is a multiple of any system's */

static struct { void *start; size_t size; } kept[SLOTS];
static size_t count, bytes;
static atomic_flag busy = ATOMIC_FLAG_INIT;

static void *take(size_t slot) {
    void *start = kept[slot].start;
    bytes -= kept[slot].size;
    kept[slot] = kept[--count];
    return start;
}

/* A kept buffer of just this size. If there is none, as many bytes are freed as will be allocated,
 * so that what is kept and what is in use never add up to more than was once in use. */
static void *reuse(size_t size) {
    void *start = NULL;
    if (atomic_flag_test_and_set(&busy)) return NULL;
    for (size_t slot = count; !start && slot--;)
        if (kept[slot].size == size) start = take(slot);
    for (size_t before = bytes; !start && count && before - bytes < size;) free(take(0));
    atomic_flag_clear(&busy);
    return start;
}

void forget_buffers(void) { reuse(SIZE_MAX); }

static void *allocate(void *context, size_t size) {
    void *start = reuse(size);
    if (start) return start;
    if (posix_memalign(&start, HUGE_PAGE, size)) return NULL;
#ifdef MADV_HUGEPAGE
    madvise(start, size, MADV_HUGEPAGE); /* as NumPy's own allocator does */
#endif
    return start;
}

/* After MADV_FREE, the system takes a page back if it runs short before we write there again. */
static void release(void *context, void *start, size_t size) {
#ifdef MADV_FREE
    if (size >= PAGE && !atomic_flag_test_and_set(&busy)) {
        if (count < SLOTS && size <= MOST_BYTES - bytes && (uintptr_t)start % PAGE == 0 &&
            !madvise(start, size / PAGE * PAGE, MADV_FREE)) {
            kept[count].start = start, kept[count++].size = size;
            bytes += size;
            start = NULL;
        }
        atomic_flag_clear(&busy);
    }
#endif
    free(start);
}

static void *zeroed(void *context, size_t n, size_t size) { return calloc(n, size); }
static void *resize(void *context, void *start, size_t size) { return realloc(start, size); }

/* NumPy's PyDataMem_Handler. */
const struct {
    char name[127];
    uint8_t version;
    void *context;
    void *(*malloc)(void *, size_t);
    void *(*calloc)(void *, size_t, size_t);
    void *(*realloc)(void *, void *, size_t);
    void (*free)(void *, void *, size_t);
} allocator = {"float_array", 1, NULL, allocate, zeroed, resize, release};

/* What a capsule of it is called. NumPy reads this until the last array is gone. */
const char capsule_name[] = "mem_handler";
