/* The loops that quantize a matrix. Each row is divided into groups of `width` values that share a
 * scale, and the last group of a row may be shorter. The values are bfloat16 if `size` is 2, and
 * float32 if it is 4. kernels/quantize.py has NumPy versions that give the same bits. */

#include "loops.h"

typedef union {
    float value;
    int32_t bits;
} Word;

#define GROUPS(at, n, rows, columns, width)                                          \
    EACH(row, rows)                                                                  \
    for (ptrdiff_t at = row * (columns), end = at + (columns), n;                    \
         n = MIN(width, end - at), n > 0; at += n)

/* Finds the largest magnitude of each group. Compared as an integer, NaN is the largest of all. */
void group_maxima(const void *in, ptrdiff_t size, ptrdiff_t rows, ptrdiff_t columns,
                  ptrdiff_t width, u32 *restrict out) {
    GROUPS(at, n, rows, columns, width) {
        if (size == 2) {
            uint16_t most = 0;
            EACH(i, n) {
                uint16_t magnitude = ((const u16 *)in)[at + i] & INT16_MAX;
                most = MAX(most, magnitude);
            }
            *out++ = (uint32_t)most << 16;
        } else {
            uint32_t most = 0;
            EACH(i, n) {
                uint32_t magnitude = ((const u32 *)in)[at + i] & INT32_MAX;
                most = MAX(most, magnitude);
            }
            *out++ = most;
        }
    }
}

/* Adding a large enough number makes the processor round to the precision of the code. */
INLINE uint8_t float8_code(float x) {
    Word word = {x}, most = {448.0f}, least = {0x1p-6f};
    Word size = {.bits = MIN(word.bits & INT32_MAX, most.bits)};
    int32_t exponent = MAX(size.bits & 0x7f800000, least.bits);
    Word large = {.bits = exponent + (20 << 23)}, sum = {size.value + large.value};
    return (sum.bits - large.bits + ((exponent - least.bits) >> 20)) | (word.bits >> 24 & 0x80);
}

INLINE uint8_t integer_code(float x, float highest, int32_t offset) {
    Word sum = {MIN(MAX(x, -highest - 1), highest) + 0x1.8p23f};
    return sum.bits + offset;
}

#define ROUND_GROUP(value)                                                     \
    if (bits) EACH(i, n) out[at + i] = integer_code(value / scale, highest, offset); \
    else EACH(i, n) out[at + i] = float8_code(value / scale)

/* Divides each value by its group's scale, and rounds it to one byte: a signed integer of `bits`
 * bits plus `offset`, or a float8_e4m3fn if `bits` is 0. Values out of range are clipped. */
void round_scaled(const void *restrict in, ptrdiff_t size, ptrdiff_t rows, ptrdiff_t columns,
                  ptrdiff_t width, const f32 *scales, ptrdiff_t bits, ptrdiff_t offset,
                  uint8_t *restrict out) {
    float highest = (1 << bits) / 2 - 1;
    GROUPS(at, n, rows, columns, width) {
        float scale = *scales++;
        if (size == 2) {
            ROUND_GROUP((Word){.bits = (uint32_t)((const u16 *)in)[at + i] << 16}.value);
        } else {
            ROUND_GROUP(((const f32 *)in)[at + i]);
        }
    }
}
