/* Dequantization of integer codes of 2 to 8 bits, as GPTQ, AWQ and MLX store them. Each row is a
 * stream of bits, with the first code in the lowest bits. kernels/integers.py has the NumPy twins. */

#include "loops.h"

#define STRIP 1024 /* codes; a multiple of 8, so that a strip starts at a whole byte */

/* In floats.c. It returns 0 if a value is not finite or is out of range. */
int cast(const void *from, const char *in, const void *to, char *out, ptrdiff_t count);

typedef struct {
    ptrdiff_t bits, rows, columns, row_bytes;
    ptrdiff_t grid_width; /* the number of scales in a row */
    ptrdiff_t group_size;
    ptrdiff_t skip; /* the columns of the first group that come before the first code */
    ptrdiff_t adds; /* whether `offsets` are biases to add, and not zero points to subtract */
    ptrdiff_t itemsize, out_stride;
    const uint8_t *codes;
    const f32 *scales, *offsets;
    const u32 *groups; /* the group of each column, or NULL if they are in order */
} Block;

/* Eight codes fill `bits` bytes. Each of three steps halves the fields, and moves them apart. */
INLINE void unpack_by_eights(const uint8_t *in, int bits, ptrdiff_t n, uint8_t *restrict out) {
    uint64_t four = (1ull << 4 * bits) - 1, two = ((1ull << 2 * bits) - 1) * 0x100000001ull;
    uint64_t one = ((1ull << bits) - 1) * 0x1000100010001ull;
    EACH(i, (n + 7) / 8) {
        uint64_t x = 0;
        EACH(j, bits) x |= (uint64_t)in[i * bits + j] << 8 * j;
        x = (x & four) | (x >> 4 * bits) << 32;
        x = (x & two) | (x >> 2 * bits & two) << 16;
        ((u64 *)out)[i] = (x & one) | (x >> bits & one) << 8;
    }
}

/* Returns a strip of codes with one in each byte: `in` itself if possible, else `out`. */
NOINLINE const uint8_t *unpack(const uint8_t *in, int bits, ptrdiff_t n, uint8_t *restrict out) {
    switch (bits) {
    case 8: return in;
    case 4: EACH(i, (n + 1) / 2) ((u16 *)out)[i] = (in[i] | in[i] << 4) & 0x0f0f; break;
    case 2: unpack_by_eights(in, 2, n, out); break;
    case 3: unpack_by_eights(in, 3, n, out); break;
    case 5: unpack_by_eights(in, 5, n, out); break;
    case 6: unpack_by_eights(in, 6, n, out); break;
    default: unpack_by_eights(in, 7, n, out);
    }
    return out;
}

INLINE void scale_strip(const Block *b, int adds, ptrdiff_t row, ptrdiff_t at, ptrdiff_t n,
                        const uint8_t *restrict codes, float *restrict out) {
    const f32 *scales = b->scales + row * b->grid_width, *offsets = b->offsets + row * b->grid_width;
#define VALUE(code, g) (adds ? (code) * scales[g] + offsets[g] : ((code) - offsets[g]) * scales[g])
    if (b->groups) {
        EACH(i, n) out[i] = VALUE(codes[i], (int32_t)b->groups[at + i]);
        return;
    }
    ptrdiff_t size = b->group_size, group = (b->skip + at) / size;
    for (ptrdiff_t i = 0, end = size - (b->skip + at) % size; i < n; end += size, group++) {
        ptrdiff_t stop = MIN(end, n);
        for (; i + 32 <= stop; i += 32) {
#pragma omp simd
            EACH(j, 32) out[i + j] = VALUE(codes[i + j], group);
        }
        for (; i < stop; i++) out[i] = VALUE(codes[i], group);
    }
}

int decode_integers(const Block *b, const void *float32, const void *to, char *out) {
    _Alignas(64) uint8_t scratch[STRIP];
    _Alignas(64) float values[STRIP];
    EACH(row, b->rows) for (ptrdiff_t at = 0; at < b->columns; at += STRIP) {
        ptrdiff_t n = MIN(STRIP, b->columns - at);
        const uint8_t *packed = b->codes + row * b->row_bytes + at / 8 * b->bits;
        const uint8_t *codes = unpack(packed, (int)b->bits, n, scratch);
        if (b->adds) scale_strip(b, 1, row, at, n, codes, values);
        else scale_strip(b, 0, row, at, n, codes, values);
        char *target = out + row * b->out_stride + at * b->itemsize;
        if (!cast(float32, (const char *)values, to, target, n)) return 0;
    }
    return 1;
}

/* Exchanges the high field of each pair in `a` with the low field of the same pair in `b`. */
INLINE void exchange(uint32_t *a, uint32_t *b, int shift, uint32_t low_fields) {
    uint32_t changes = (*a >> shift ^ *b) & low_fields;
    *b ^= changes, *a ^= changes << shift;
}

/* Repacks AWQ's words, which hold 8 columns of one row, into words that hold 8 rows of one column.
 * `in` has 8 * `count` rows of `width` words, and `out` has `count` rows of 8 * `width` words. */
void repack_awq(const u32 *restrict in, u32 *restrict out, ptrdiff_t count, ptrdiff_t width) {
    EACH(row, count) {
        const u32 *source = in + 8 * row * width;
        u32 *target = out + 8 * row * width;
#pragma omp simd
        EACH(j, width) {
            uint32_t a = source[j], b = source[width + j], c = source[2 * width + j];
            uint32_t d = source[3 * width + j], e = source[4 * width + j];
            uint32_t f = source[5 * width + j], g = source[6 * width + j];
            uint32_t h = source[7 * width + j];
            exchange(&a, &e, 16, 0xffff), exchange(&b, &f, 16, 0xffff);
            exchange(&c, &g, 16, 0xffff), exchange(&d, &h, 16, 0xffff);
            exchange(&a, &c, 8, 0xff00ff), exchange(&b, &d, 8, 0xff00ff);
            exchange(&e, &g, 8, 0xff00ff), exchange(&f, &h, 8, 0xff00ff);
            exchange(&a, &b, 4, 0xf0f0f0f), exchange(&c, &d, 4, 0xf0f0f0f);
            exchange(&e, &f, 4, 0xf0f0f0f), exchange(&g, &h, 4, 0xf0f0f0f);
            /* AWQ puts the even columns in the low half of a word, and the odd ones in the high. */
            target[8 * j] = a, target[8 * j + 1] = e, target[8 * j + 2] = b, target[8 * j + 3] = f;
            target[8 * j + 4] = c, target[8 * j + 5] = g, target[8 * j + 6] = d;
            target[8 * j + 7] = h;
        }
    }
}
