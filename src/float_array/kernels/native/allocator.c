/* A NumPy allocator (NEP 49) that caches a few freed buffers, because the kernel takes longer to
 * zero new pages than we take to fill them.
 *
 * NumPy frees a buffer when its last view is gone. So arrays own their data as usual, and no
 * Python code runs that a signal could interrupt. No thread ever waits for the lock. A thread
 * that finds it taken, as a forked child might, bypasses the cache. */

#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include "loops.h"
#include <stdatomic.h>
#include <sys/mman.h>

enum { SLOTS = 64, MAX_BYTES = 256 << 20 };
enum { HUGE_PAGE = 2 << 20 }; /* each buffer is aligned to this, so it is mapped with padding */

/* Each buffer is a separate mapping, because aligned buffers would fragment malloc's heap. This
 * header is stored just before the start of the buffer. */
typedef struct { void *mapping; size_t size; } Header;

static Header *header(void *start) { return (Header *)start - 1; }
static void unmap(void *start) { munmap(header(start)->mapping, header(start)->size + HUGE_PAGE); }

static void *map(size_t size) {
    if (size > PTRDIFF_MAX) return NULL;
    void *mapping = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (mapping == MAP_FAILED) return NULL;
    void *start = (void *)(((uintptr_t)mapping / HUGE_PAGE + 1) * HUGE_PAGE);
    *header(start) = (Header){mapping, size};
#ifdef MADV_HUGEPAGE
    madvise(start, size, MADV_HUGEPAGE); /* as NumPy's own allocator does */
#endif
    return start;
}

static void *cached[SLOTS];
static size_t count, bytes;
static atomic_flag busy = ATOMIC_FLAG_INIT;

static void *take(size_t slot) {
    void *start = cached[slot];
    bytes -= header(start)->size;
    cached[slot] = cached[--count];
    return start;
}

/* Returns a cached buffer of exactly this size. If there is none, frees as many cached bytes as
 * the caller will allocate, and returns NULL. So the cache never raises the peak memory use. */
static void *reuse(size_t size) {
    void *start = NULL;
    if (atomic_flag_test_and_set(&busy)) return NULL;
    for (size_t slot = count; !start && slot--;)
        if (header(cached[slot])->size == size) start = take(slot);
    for (size_t before = bytes; !start && count && before - bytes < size;) unmap(take(0));
    atomic_flag_clear(&busy);
    return start;
}

void forget_buffers(void) { reuse(SIZE_MAX); }

static void *allocate(void *context, size_t size) {
    void *start = reuse(size);
    return start ? start : map(size);
}

/* After MADV_FREE, the kernel may reclaim a page if memory runs short before we write to it
 * again. */
static void release(void *context, void *start, size_t guessed_size) {
    if (!start) return;
#ifdef MADV_FREE
    if (!atomic_flag_test_and_set(&busy)) {
        size_t size = header(start)->size;
        int keep = count < SLOTS && size <= MAX_BYTES - bytes && !madvise(start, size, MADV_FREE);
        if (keep) cached[count++] = start, bytes += size;
        atomic_flag_clear(&busy);
        if (keep) return;
    }
#endif
    unmap(start);
}

static void *zeroed(void *context, size_t n, size_t size) {
    return size && n > SIZE_MAX / size ? NULL : map(n * size);
}

static void *resize(void *context, void *start, size_t size) {
    void *moved = map(size);
    if (moved && start) memcpy(moved, start, MIN(size, header(start)->size)), unmap(start);
    return moved;
}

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

/* The name of the allocator's PyCapsule. NumPy reads it until the last array has been freed. */
const char capsule_name[] = "mem_handler";
