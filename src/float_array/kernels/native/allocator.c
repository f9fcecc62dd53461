/* A NumPy allocator (NEP 49) that caches a few freed buffers, because the kernel takes longer to
 * zero new pages than we take to fill them.
 *
 * NumPy frees a buffer when its last view is gone. So arrays own their data as usual, and no
 * Python code runs that a signal could interrupt. No thread ever waits for the lock. A thread
 * that finds it taken, as a forked child might, bypasses the cache. */

#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include "loops.h"
#include <stdatomic.h>

enum { SLOTS = 64, MAX_BYTES = 256 << 20 };

/* The operating system's part. Each buffer is aligned to ALIGNMENT, so it is mapped with padding.
 * `mark_unused` returns whether a freed buffer may be cached. */
#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

enum { ALIGNMENT = 4096 }; /* Windows has no transparent huge pages, and would commit the padding */

static void *map_pages(size_t size) { return VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
static void unmap_pages(void *mapping, size_t size) { VirtualFree(mapping, 0, MEM_RELEASE); }
static void prefer_huge_pages(void *start, size_t size) {}
static int mark_unused(void *start, size_t size) { return 1; } /* MEM_RESET would leave it committed */
#else
#include <sys/mman.h>

enum { ALIGNMENT = 2 << 20 }; /* a huge page */

static void *map_pages(size_t size) {
    void *mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    return mapping == MAP_FAILED ? NULL : mapping;
}

static void unmap_pages(void *mapping, size_t size) { munmap(mapping, size); }

static void prefer_huge_pages(void *start, size_t size) {
#ifdef MADV_HUGEPAGE
    madvise(start, size, MADV_HUGEPAGE); /* as NumPy's own allocator does */
#endif
}

#if defined __linux__ && !defined MADV_FREE
#define MADV_FREE 8 /* the wheels are compiled with the headers of a glibc that is too old for it */
#endif

/* After MADV_FREE, the kernel may reclaim a page if memory runs short before we write to it
 * again. */
static int mark_unused(void *start, size_t size) { return !madvise(start, size, MADV_FREE); }
#endif

/* Each buffer is a separate mapping, because aligned buffers would fragment malloc's heap. This
 * header is stored just before the start of the buffer. */
typedef struct { void *mapping; size_t size; } Header;

static Header *header(void *start) { return (Header *)start - 1; }
static void unmap(void *start) { unmap_pages(header(start)->mapping, header(start)->size + ALIGNMENT); }

static void *map(size_t size) {
    if (size > PTRDIFF_MAX) return NULL;
    void *mapping = map_pages(size + ALIGNMENT);
    if (!mapping) return NULL;
    void *start = (void *)(((uintptr_t)mapping / ALIGNMENT + 1) * ALIGNMENT);
    *header(start) = (Header){mapping, size};
    prefer_huge_pages(start, size);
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

static void release(void *context, void *start, size_t guessed_size) {
    if (!start) return;
    if (!atomic_flag_test_and_set(&busy)) {
        size_t size = header(start)->size;
        int keep = count < SLOTS && size <= MAX_BYTES - bytes && mark_unused(start, size);
        if (keep) cached[count++] = start, bytes += size;
        atomic_flag_clear(&busy);
        if (keep) return;
    }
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
