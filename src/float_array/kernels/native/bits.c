/* Transposes and XOR deltas of elements of 1, 2, 4, 8 or 16 bytes, whatever their dtype. */

#include "loops.h"

/* Inlines the call for each size, so that a memcpy of one element is one move. */
#define BY_SIZE(size, fn, ...)              \
    ((size) == 1   ? fn(1, __VA_ARGS__)     \
     : (size) == 2 ? fn(2, __VA_ARGS__)     \
     : (size) == 4 ? fn(4, __VA_ARGS__)     \
     : (size) == 8 ? fn(8, __VA_ARGS__)     \
                   : fn(16, __VA_ARGS__))

enum { ROWS = 128, WIDTH = 512 }; /* the rows of a block, and the bytes per row */

/* Rows that are a power of two apart evict each other from the cache, so each block is copied
 * through a buffer with padded rows. */
INLINE void transpose_as(int size, const char *in, ptrdiff_t in_step, char *restrict out,
                         ptrdiff_t out_step, ptrdiff_t rows, ptrdiff_t columns) {
    _Alignas(64) char block[ROWS][WIDTH + 64];
    for (ptrdiff_t top = 0; top < rows; top += ROWS)
        for (ptrdiff_t left = 0; left < columns; left += WIDTH / size) {
            ptrdiff_t height = MIN(ROWS, rows - top), width = MIN(WIDTH / size, columns - left);
            EACH(i, height) {
                const char *row = in + (top + i) * in_step + left * size;
                prefetch(row, 4 * in_step, width * size);
                memcpy(block[i], row, width * size);
            }
            EACH(j, width) {
                char *row = out + (left + j) * out_step + top * size;
                prefetch(row, 4 * out_step, height * size);
                EACH(i, height) memcpy(row + i * size, block[i] + j * size, size);
            }
        }
}

/* Transposes `in`, a matrix of `rows` by `columns`, into `out`. The steps are row strides in
 * bytes. */
void transpose(ptrdiff_t size, const char *in, ptrdiff_t in_step, char *out, ptrdiff_t out_step,
               ptrdiff_t rows, ptrdiff_t columns) {
    if (size == 1) transpose_as(1, in, in_step, out, out_step, rows, columns);
    if (size == 2) transpose_as(2, in, in_step, out, out_step, rows, columns);
    if (size == 4) transpose_as(4, in, in_step, out, out_step, rows, columns);
}

/* Sets one element to a ^ b, and returns whether any bit is set in it. */
INLINE int flip(int size, char *out, const char *a, const char *b) {
    uint64_t x[2] = {0}, y[2] = {0};
    memcpy(x, a, size);
    memcpy(y, b, size);
    x[0] ^= y[0], x[1] ^= y[1];
    memcpy(out, x, size);
    return (x[0] | x[1]) != 0;
}

enum { GROUP = 16, GROUPS = 64 };

/* Changes are rare and scattered, so a branch on each would be mispredicted. Instead, every
 * candidate is written to the output, and the count advances only if it differs. This is done
 * first for groups of bytes, and then for the elements of the groups that differ. */
INLINE ptrdiff_t find_as(int size, const char *old, const char *new, ptrdiff_t bytes, u32 *indices,
                         char *flips) {
    ptrdiff_t found = 0, at = 0;
    for (; at + GROUP * GROUPS <= bytes; at += GROUP * GROUPS) {
        ptrdiff_t starts[GROUPS], groups = 0;
        prefetch_ahead(old + at, GROUP * GROUPS);
        prefetch_ahead(new + at, GROUP * GROUPS);
        EACH(g, GROUPS) {
            const u64 *x = (const u64 *)(old + at) + 2 * g, *y = (const u64 *)(new + at) + 2 * g;
            starts[groups] = at + g * GROUP;
            groups += ((x[0] ^ y[0]) | (x[1] ^ y[1])) != 0;
        }
        EACH(g, groups) EACH(i, GROUP / size) {
            size_t byte = starts[g] + i * size;
            indices[found] = byte / size;
            found += flip(size, flips + found * size, old + byte, new + byte);
        }
    }
    for (; at < bytes; at += size) {
        indices[found] = at / size;
        found += flip(size, flips + found * size, old + at, new + at);
    }
    return found;
}

/* Returns how many elements differ. `indices` and `flips` must have space for every element. */
ptrdiff_t find_changes(ptrdiff_t size, const char *old, const char *new, ptrdiff_t count,
                       u32 *indices, char *flips) {
    return BY_SIZE(size, find_as, old, new, count * size, indices, flips);
}

INLINE void apply_as(int size, char *values, const u32 *indices, const char *flips, ptrdiff_t n) {
    EACH(i, n) {
        char *value = values + (ptrdiff_t)indices[i] * size;
        __builtin_prefetch(values + (ptrdiff_t)indices[MIN(i + 16, n - 1)] * size);
        flip(size, value, value, flips + i * size);
    }
}

void apply_changes(ptrdiff_t size, char *values, const u32 *indices, const char *flips,
                   ptrdiff_t n) {
    BY_SIZE(size, apply_as, values, indices, flips, n);
}
