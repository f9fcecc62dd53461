/* Casts, sums, merges and statistics of floating-point values, in one pass over memory. The
 * values are processed in strips that fit the L1 cache: each strip is widened, computed and
 * narrowed before the next is read.
 *
 * These loops handle only finite values that the result's dtype can represent. At any other
 * value they report failure, and the NumPy fallback redoes the block. So NaN payloads and error
 * messages are defined in one place. */

#include "loops.h"
#include <math.h>
#ifdef __F16C__
#include <immintrin.h>
#endif

#define STRIP 512
#define STRIPS(at, n, count) \
    for (ptrdiff_t at = 0, n; n = MIN(STRIP, (count) - at), n > 0; at += n)
#define SCRATCH(type, name) _Alignas(64) type name[STRIP]

typedef struct {
    int32_t size, mantissa, bias; /* in bytes; in bits; of the exponent */
    int32_t signed_zero;          /* if 0, the bits of -0 mean NaN */
    float max_value;              /* the largest finite value, unless the size is 8 */
} Format;

INLINE uint32_t bits_of(float x) { return (union { float x; uint32_t bits; }){.x = x}.bits; }
INLINE float float_of(uint32_t b) { return (union { float x; uint32_t bits; }){.bits = b}.x; }
INLINE int32_t magnitude(float x) { return bits_of(x) & INT32_MAX; }
INLINE int is_bfloat(const Format *f) { return f->size == 2 && f->mantissa == 7; }

/* Converts a float16 or float8 to float32. Every value that is not finite becomes NaN. */
INLINE float decode(const Format *f, int32_t code, int sign_bit) {
    int32_t size = code & ((1 << sign_bit) - 1), sign = code >> sign_bit;
    int32_t normal = (size << (23 - f->mantissa)) + ((127 - f->bias) << 23);
    float subnormal = (float)size * float_of((128 - f->bias - f->mantissa) << 23);
    int32_t bits = size < (1 << f->mantissa) ? magnitude(subnormal) : normal;
    int32_t nan_code = f->signed_zero ? -1 : 1 << sign_bit;
    int32_t special = (bits > magnitude(f->max_value)) | (code == nan_code);
    return float_of(bits | -special | (uint32_t)sign << 31);
}

/* Converts a float32 to float16 or float8. Adding a large enough number makes the processor
 * round to the narrow precision. */
INLINE uint32_t encode(const Format *f, float x, int sign_bit) {
    int32_t least = (128 - f->bias) << 23, shift = 23 - f->mantissa;
    uint32_t exponent = MAX(magnitude(x) & 0x7f800000, least), large = exponent + (shift << 23);
    uint32_t code = bits_of(fabsf(x) + float_of(large)) - large + ((exponent - least) >> shift);
    return code | (bits_of(x) >> 31 & ((code | f->signed_zero) != 0)) << sign_bit;
}

INLINE float from_bfloat(uint32_t code) { return float_of(code << 16); }
INLINE uint32_t to_bfloat(float x) { return (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16; }

/* Rounds towards zero, and sets the last bit if the result is inexact. That bit keeps an inexact
 * value from looking like a tie, so rounding again gives the same bits as rounding once. */
INLINE float to_odd(double x) {
    float near = (float)x;
    return float_of((bits_of(near) - (fabs(near) > fabs(x))) | (near != x));
}

/* Returns a strip of float32 or narrower values as float32: `in` itself if possible, else `out`. */
NOINLINE const f32 *read_float(const Format *f, const void *in, ptrdiff_t n, f32 *restrict out) {
    const u16 *halves = in;
    prefetch_ahead(in, n * f->size);
    if (f->size == 4) return in;
    if (f->size == 1) {
        EACH(i, n) out[i] = decode(f, ((const uint8_t *)in)[i], 7);
    } else if (is_bfloat(f)) {
        EACH(i, n) out[i] = from_bfloat(halves[i]);
    } else {
        ptrdiff_t i = 0;
#ifdef __F16C__
        for (; i + 8 <= n; i += 8) {
            __m128i eight = _mm_loadu_si128((const void *)(halves + i));
            _mm256_storeu_ps((void *)(out + i), _mm256_cvtph_ps(eight));
        }
#endif
        for (; i < n; i++) out[i] = decode(f, halves[i], 15);
    }
    return out;
}

NOINLINE const f64 *read_double(const Format *f, const void *in, ptrdiff_t n, f64 *restrict out) {
    SCRATCH(float, scratch);
    if (f->size == 8) return prefetch_ahead(in, n * 8), in;
    const f32 *values = read_float(f, in, n, scratch);
    EACH(i, n) out[i] = values[i];
    return out;
}

/* Rounds a strip to float32 or narrower. Returns whether all values were finite and in range. */
NOINLINE int write_float(const Format *f, const f32 *in, ptrdiff_t n, void *restrict out) {
    u16 *halves = out;
    int32_t headroom = 0;
    prefetch_ahead(out, n * f->size);
    EACH(i, n) headroom |= magnitude(f->max_value) - magnitude(in[i]);
    if (f->size == 4) {
        EACH(i, n) ((f32 *)out)[i] = in[i];
    } else if (f->size == 1) {
        EACH(i, n) ((uint8_t *)out)[i] = encode(f, in[i], 7);
    } else if (is_bfloat(f)) {
        EACH(i, n) halves[i] = to_bfloat(in[i]);
    } else {
        ptrdiff_t i = 0;
#ifdef __F16C__
        for (; i + 8 <= n; i += 8) {
            __m256 eight = _mm256_loadu_ps((const void *)(in + i));
            _mm_storeu_si128((void *)(halves + i), _mm256_cvtps_ph(eight, 0)); /* to nearest */
        }
#endif
        for (; i < n; i++) halves[i] = encode(f, in[i], 15);
    }
    return headroom >= 0;
}

NOINLINE int write_double(const Format *f, const f64 *in, ptrdiff_t n, void *restrict out) {
    SCRATCH(float, scratch);
    if (f->size == 8) {
        int64_t special = 0;
        prefetch_ahead(out, n * 8);
        EACH(i, n) ((f64 *)out)[i] = in[i], special |= !(fabs(in[i]) <= DBL_MAX);
        return !special;
    }
    if (f->size == 4) EACH(i, n) scratch[i] = (float)in[i];
    else EACH(i, n) scratch[i] = to_odd(in[i]);
    return write_float(f, scratch, n, out);
}

int cast(const Format *from, const char *in, const Format *to, char *out, ptrdiff_t count) {
    SCRATCH(float, floats);
    SCRATCH(double, doubles);
    STRIPS(at, n, count) {
        const char *source = in + at * from->size;
        char *target = out + at * to->size;
        int ok = from->size == 8 || to->size == 8
                     ? write_double(to, read_double(from, source, n, doubles), n, target)
                     : write_float(to, read_float(from, source, n, floats), n, target);
        if (!ok) return 0;
    }
    return 1;
}

typedef struct {
    const Format *format;
    const char *values;
    double factor;
} Term;

/* Sums from left to right, rounding each product and each sum as NumPy does. The total starts at
 * -0, which changes no value. bfloat16, the most common dtype, skips the scratch buffer for
 * speed. */
#define SUM_IN(type)                                                                      \
    STRIPS(at, n, count) {                                                                \
        SCRATCH(type, total);                                                             \
        SCRATCH(type, scratch);                                                           \
        EACH(k, length) {                                                                 \
            const Format *f = terms[k].format;                                            \
            const void *in = terms[k].values + at * f->size;                              \
            type factor = (type)terms[k].factor, zero = -0.0;                             \
            if (is_bfloat(f)) {                                                           \
                const u16 *x = in;                                                        \
                prefetch_ahead(x, n * 2);                                                 \
                EACH(i, n) total[i] = (k ? total[i] : zero) + from_bfloat(x[i]) * factor; \
            } else {                                                                      \
                __auto_type x = read_##type(f, in, n, scratch);                           \
                EACH(i, n) total[i] = (k ? total[i] : zero) + x[i] * factor;              \
            }                                                                             \
        }                                                                                 \
        if (divisor != 1) EACH(i, n) total[i] /= (type)divisor;                           \
        if (!write_##type(to, total, n, out + at * to->size)) return 0;                   \
    }

int weighted_sum(const Term *terms, ptrdiff_t length, ptrdiff_t divisor, const Format *to,
                 char *out, ptrdiff_t count) {
    int widest = to->size;
    EACH(k, length) widest = MAX(widest, terms[k].format->size);
    if (widest == 8) SUM_IN(double) else SUM_IN(float)
    return 1;
}

typedef struct {
    double outside;            /* how many are outside the tolerance */
    double absolute, relative; /* the largest |a - b| and |a - b| / |b| */
    double diffs, sizes;        /* the sums of the squares of a - b and of b */
} DiffStats;

NOINLINE void diff_exact(DiffStats *t, const f64 *a, const f64 *b, ptrdiff_t n, double rtol,
                         double atol) {
    double outside = 0, absolute = t->absolute, relative = t->relative, diffs = 0, sizes = 0;
    double new_maxima = 0; /* division is slow, so it runs only if a ratio may be a new maximum */
#pragma omp simd reduction(+ : outside, new_maxima, diffs, sizes) reduction(max : absolute)
    EACH(i, n) {
        double diff = fabs(a[i] - b[i]), size = fabs(b[i]);
        outside += diff > size * rtol + atol ? 1.0 : 0.0;
        new_maxima += diff >= size * relative ? diff : 0.0;
        absolute = MAX(diff, absolute);
        diffs += diff * diff;
        sizes += size * size;
    }
    if (new_maxima) {
#pragma omp simd reduction(max : relative)
        EACH(i, n) relative = MAX(fabs((a[i] - b[i]) / b[i]), relative); /* skips 0 / 0 */
    }
    *t = (DiffStats){t->outside + outside, absolute, relative, t->diffs + diffs, t->sizes + sizes};
}

/* The fast path for zero tolerances. float32 is enough for a strip that comes near neither
 * maximum, and whose squares fit float32, as most strips do. Returns whether this strip
 * qualified. */
NOINLINE int diff_fast(DiffStats *t, const f32 *a, const f32 *b, ptrdiff_t n) {
    float absolute = MIN(t->absolute * 0.999999, FLT_MAX), diffs = 0, sizes = 0;
    float relative = MIN(t->relative * 0.999999, FLT_MAX);
    int32_t outside = 0, new_maxima = 0;
#pragma omp simd reduction(+ : outside, new_maxima, diffs, sizes)
    EACH(i, n) {
        float diff = fabsf(a[i] - b[i]), size = fabsf(b[i]);
        outside += diff > 0;
        new_maxima += (diff > 0) & (diff >= MIN(size * relative, absolute));
        diffs += diff * diff;
        sizes += size * size;
    }
    if (new_maxima || !isfinite(diffs + sizes) || sizes < 1e-20f || (outside && diffs < 1e-20f))
        return 0;
    t->outside += outside, t->diffs += diffs, t->sizes += sizes;
    return 1;
}

/* Accumulates the differences of `a` and `b` into `t`. If a value is not finite, neither are the
 * sums. */
void diff_stats(const Format *of_a, const char *a, const Format *of_b, const char *b,
                ptrdiff_t count, double rtol, double atol, DiffStats *t) {
    SCRATCH(float, floats[2]);
    SCRATCH(double, doubles[2]);
    int quick = of_a->size <= 2 && of_b->size <= 2 && rtol == 0 && atol == 0;
    STRIPS(at, n, count) {
        const char *x = a + at * of_a->size, *y = b + at * of_b->size;
        if (quick && diff_fast(t, read_float(of_a, x, n, floats[0]),
                               read_float(of_b, y, n, floats[1]), n))
            continue;
        diff_exact(t, read_double(of_a, x, n, doubles[0]), read_double(of_b, y, n, doubles[1]),
                   n, rtol, atol);
    }
}

/* Writes the minimum, the maximum and the sum. If a value is not finite, neither is the sum. */
void summarize(const Format *format, const char *in, ptrdiff_t count, double *results) {
    SCRATCH(double, scratch);
    double low = INFINITY, high = -INFINITY, sum = 0;
    STRIPS(at, n, count) {
        const f64 *x = read_double(format, in + at * format->size, n, scratch);
#pragma omp simd reduction(min : low) reduction(max : high) reduction(+ : sum)
        EACH(i, n) low = MIN(x[i], low), high = MAX(x[i], high), sum += x[i];
    }
    memcpy(results, (double[]){low, high, sum}, 3 * sizeof(double));
}

/* Increments counts[d] for each |model - base| whose 16 bits from `shift` up equal d, and whose
 * higher bits equal `prefix`. Returns whether all deltas were finite. */
int count_digits(const Format *of_model, const char *model, const Format *of_base, const char *base,
                 ptrdiff_t count, ptrdiff_t prefix, ptrdiff_t shift, uint32_t *restrict counts) {
    SCRATCH(float, scratch[2]);
    SCRATCH(uint32_t, digits);
    uint32_t start = prefix << 16;
    STRIPS(at, n, count) {
        const f32 *x = read_float(of_model, model + at * of_model->size, n, scratch[0]);
        const f32 *y = read_float(of_base, base + at * of_base->size, n, scratch[1]);
        int32_t headroom = 0;
        EACH(i, n) {
            int32_t size = magnitude(x[i] - y[i]);
            headroom |= magnitude(FLT_MAX) - size;
            digits[i] = (size >> shift) - start;
        }
        if (headroom < 0) return 0;
        EACH(i, n) if (digits[i] < 1 << 16) counts[digits[i]]++;
    }
    return 1;
}

typedef struct {
    Term model;
    const uint8_t *mask; /* if given, the deltas to keep and divide by the density */
    double density, threshold; /* without a mask, deltas below the threshold are dropped */
} TaskVector;

INLINE void weigh_delta(const TaskVector *t, ptrdiff_t at, ptrdiff_t n, const f32 *base,
                        float *restrict out) {
    SCRATCH(float, scratch);
    const Format *f = t->model.format;
    const f32 *x = read_float(f, t->model.values + at * f->size, n, scratch);
    const uint8_t *mask = t->mask;
    float factor = t->model.factor, density = t->density, threshold = t->threshold;
    if (mask) EACH(i, n) out[i] = (x[i] - base[i]) * (mask[at + i] != 0) / density * factor;
    else EACH(i, n) out[i] = (x[i] - base[i]) * (fabsf(x[i] - base[i]) >= threshold) * factor;
}

/* Computes the base plus `scale` times the sum of the weighted deltas. With `elect_sign`, the
 * sum is replaced by the weighted mean of the deltas that have the sign of the sum. */
int add_deltas(const TaskVector *models, ptrdiff_t length, const Format *of_base, const char *base,
               ptrdiff_t elect_sign, double scale, const Format *to, char *out, ptrdiff_t count) {
    SCRATCH(float, scratch);
    SCRATCH(float, term);
    SCRATCH(float, total);
    SCRATCH(float, sum);
    SCRATCH(float, weights);
    STRIPS(at, n, count) {
        const f32 *y = read_float(of_base, base + at * of_base->size, n, scratch);
        EACH(i, n) total[i] = sum[i] = -0.0f, weights[i] = 0;
        EACH(k, length) {
            weigh_delta(models + k, at, n, y, term);
            EACH(i, n) total[i] += term[i];
        }
        if (elect_sign) {
            int32_t headroom = 0;
            EACH(k, length) { /* recomputing from the cache is cheaper than storing the terms */
                float weight = models[k].model.factor;
                weigh_delta(models + k, at, n, y, term);
                EACH(i, n) {
                    float agrees = ((term[i] > 0) == (total[i] >= 0)) & (term[i] != 0);
                    sum[i] += term[i] * agrees, weights[i] += agrees * weight;
                }
            }
            EACH(i, n) {
                headroom |= magnitude(FLT_MAX) - MAX(magnitude(weights[i]), magnitude(total[i]));
                total[i] = sum[i] / MAX(weights[i], FLT_MIN);
            }
            if (headroom < 0) return 0;
        }
        EACH(i, n) total[i] = total[i] * (float)scale + y[i];
        if (!write_float(to, total, n, out + at * to->size)) return 0;
    }
    return 1;
}

/* Writes the table's entry for each of the 4-bit codes in `n` bytes. `shift` is 0 if a byte's first
 * code is its low half, and 4 if it is the high half. Compilers do not vectorize a lookup. */
INLINE void look_up(const uint8_t *in, ptrdiff_t n, int shift, const f32 *table, float *out) {
    ptrdiff_t i = 0;
#if defined __AVX512F__
    __m512 entries = _mm512_loadu_ps((const void *)table);
    __m512i shifts = _mm512_set1_epi64((int64_t)(4 - shift) << 32 | shift);
    for (; i + 8 <= n; i += 8) {
        __m128i bytes = _mm_loadl_epi64((const void *)(in + i));
        __m512i codes = _mm512_srlv_epi32(_mm512_cvtepu8_epi32(_mm_unpacklo_epi8(bytes, bytes)), shifts);
        _mm512_storeu_ps(out + 2 * i, _mm512_permutexvar_ps(codes, entries));
    }
#elif defined __AVX2__
    __m256 low = _mm256_loadu_ps((const void *)table), high = _mm256_loadu_ps((const void *)(table + 8));
    __m256i shifts = _mm256_xor_si256(_mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28), _mm256_set1_epi32(shift));
    for (; i + 4 <= n; i += 4) {
        __m256i codes = _mm256_srlv_epi32(_mm256_set1_epi32(*(const u32 *)(in + i)), shifts);
        __m256 is_high = _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28));
        _mm256_storeu_ps(out + 2 * i, _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, codes),
                                                       _mm256_permutevar8x32_ps(high, codes), is_high));
    }
#endif
    for (; i < n; i++) {
        out[2 * i] = table[in[i] >> shift & 15];
        out[2 * i + 1] = table[in[i] >> (4 - shift) & 15];
    }
}

#ifdef __AVX2__
/* Writes the entry of a table of 16-bit values for each of `n` codes, a multiple of 32. A shuffle
 * looks up bytes, so the low and the high bytes of the entries are looked up separately. */
INLINE void look_up_halves(const uint8_t *in, ptrdiff_t n, int high_first, const u16 *table, char *out) {
    __m256i by_half = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    __m256i entries = _mm256_shuffle_epi8(_mm256_loadu_si256((const void *)table), by_half);
    __m256i lows = _mm256_permute4x64_epi64(entries, 0x88), highs = _mm256_permute4x64_epi64(entries, 0xdd);
    for (; n; n -= 32, in += 16, out += 64) {
        __m256i bytes = _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)in));
        __m256i codes = high_first ? _mm256_srli_epi16(bytes, 4) | _mm256_slli_epi16(bytes, 8)
                                   : bytes | _mm256_slli_epi16(bytes, 4);
        codes &= _mm256_set1_epi8(15);
        __m256i low = _mm256_shuffle_epi8(lows, codes), high = _mm256_shuffle_epi8(highs, codes);
        __m256i a = _mm256_unpacklo_epi8(low, high), b = _mm256_unpackhi_epi8(low, high);
        _mm256_storeu_si256((void *)out, _mm256_permute2x128_si256(a, b, 0x20));
        _mm256_storeu_si256((void *)(out + 32), _mm256_permute2x128_si256(a, b, 0x31));
    }
}

/* Decodes `count` whole groups to a 16-bit format. A group has only 16 possible values, so those are
 * computed and rounded, and each code is then just looked up. Returns 0 if one of those values is
 * out of range, even if no code uses it. */
static int decode_whole_groups(const uint8_t *in, ptrdiff_t count, ptrdiff_t size, int high_first,
                               const f32 *table, const f32 *scales, const f32 *zeros,
                               const f32 *biases, const Format *to, char *out) {
    SCRATCH(float, values);
    SCRATCH(u16, rounded);
    STRIPS(at, n, 16 * count) {
        EACH(i, n / 16) {
            ptrdiff_t group = at / 16 + i;
            float zero = zeros ? zeros[group] : 0, bias = biases ? biases[group] : -0.0f;
            float scale = scales[group];
#pragma omp simd
            EACH(j, 16) values[16 * i + j] = (table[j] - zero) * scale + bias;
        }
        if (!write_float(to, values, n, rounded)) return 0;
        EACH(i, n / 16) {
            prefetch_ahead(in, size / 2), prefetch_ahead(out, 2 * size);
            look_up_halves(in, size, high_first, rounded + 16 * i, out);
            in += size / 2, out += 2 * size;
        }
    }
    return 1;
}
#endif

/* Decodes rows of 4-bit codes as (table[code] - zero) * scale + bias. Each row has `columns` codes
 * in whole bytes, and `groups` scales. A group has `group_size` codes, but the row begins `skip`
 * codes into its first group. `zeros` and `biases` are like `scales`, or NULL. */
int decode_nibbles(const uint8_t *in, ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t high_first,
                   const f32 *table, const f32 *scales, const f32 *zeros, const f32 *biases,
                   ptrdiff_t groups, ptrdiff_t group_size, ptrdiff_t skip, const Format *to,
                   char *out) {
#ifdef __AVX2__
    if (to->size == 2 && group_size % 32 == 0 && !skip && columns == groups * group_size &&
        decode_whole_groups(in, rows * groups, group_size, !!high_first, table, scales, zeros, biases, to, out))
        return 1;
#endif
    SCRATCH(float, values);
    EACH(row, rows) {
        ptrdiff_t group = row * groups, left = group_size - skip;
        STRIPS(at, n, columns) {
            prefetch_ahead(in, n / 2);
            look_up(in, (n + 1) / 2, high_first ? 4 : 0, table, values);
            for (float *x = values, *end = x + n; x < end;) {
                ptrdiff_t count = MIN(left, end - x);
                /* Adding -0 changes no value, not even the sign of a zero. */
                float zero = zeros ? zeros[group] : 0, bias = biases ? biases[group] : -0.0f;
                float scale = scales[group];
                for (left -= count; count >= 16; count -= 16, x += 16) {
#pragma omp simd
                    EACH(i, 16) x[i] = (x[i] - zero) * scale + bias;
                }
                for (; count; count--, x++) *x = (*x - zero) * scale + bias;
                if (!left) group++, left = group_size;
            }
            if (!write_float(to, values, n, out)) return 0;
            in += (n + 1) / 2, out += n * to->size;
        }
    }
    return 1;
}
