/* Casts, sums, merges and figures of floating-point values, in one pass over memory: a strip that fits the
 * nearest cache is widened, worked on and narrowed before the next is read.
 *
 * These loops are for finite values that the result can hold. At any other they give up, and the
 * NumPy twin does the block again. So NaN's payloads and the errors have one definition. */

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
    int32_t signed_zero;          /* if not, that pattern is NaN */
    float most;                   /* the largest finite value, unless the size is 8 */
} Format;

INLINE uint32_t bits_of(float x) { return (union { float x; uint32_t bits; }){.x = x}.bits; }
INLINE float float_of(uint32_t b) { return (union { float x; uint32_t bits; }){.bits = b}.x; }
INLINE int32_t magnitude(float x) { return bits_of(x) & INT32_MAX; }
INLINE int is_bfloat(const Format *f) { return f->size == 2 && f->mantissa == 7; }

/* A float16 or float8, with NaN for all that is not finite. */
INLINE float decode(const Format *f, int32_t code, int sign_bit) {
    int32_t size = code & ((1 << sign_bit) - 1), sign = code >> sign_bit;
    int32_t normal = (size << (23 - f->mantissa)) + ((127 - f->bias) << 23);
    float subnormal = (float)size * float_of((128 - f->bias - f->mantissa) << 23);
    int32_t bits = size < (1 << f->mantissa) ? magnitude(subnormal) : normal;
    int32_t odd = (bits > magnitude(f->most)) | (code == (f->signed_zero ? -1 : 1 << sign_bit));
    return float_of(bits | -odd | (uint32_t)sign << 31);
}

/* Adding a number that is large enough makes the processor round to the narrow precision. */
INLINE uint32_t encode(const Format *f, float x, int sign_bit) {
    int32_t least = (128 - f->bias) << 23, shift = 23 - f->mantissa;
    uint32_t exponent = MAX(magnitude(x) & 0x7f800000, least), large = exponent + (shift << 23);
    uint32_t code = bits_of(fabsf(x) + float_of(large)) - large + ((exponent - least) >> shift);
    return code | (bits_of(x) >> 31 & ((code | f->signed_zero) != 0)) << sign_bit;
}

INLINE float from_bfloat(uint32_t code) { return float_of(code << 16); }
INLINE uint32_t to_bfloat(float x) { return (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16; }

/* Cut towards zero, with the last bit set if anything was lost. That bit breaks a false tie, so
 * rounding the result again gives what rounding once would. */
INLINE float to_odd(double x) {
    float near = (float)x;
    return float_of((bits_of(near) - (fabs(near) > fabs(x))) | (near != x));
}

/* A strip of at most 4 bytes a value, as float32: where it lies, or else in `out`. */
APART const f32 *read_float(const Format *f, const void *in, ptrdiff_t n, f32 *restrict out) {
    const u16 *halves = in;
    look_ahead(in, n * f->size);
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

APART const f64 *read_double(const Format *f, const void *in, ptrdiff_t n, f64 *restrict out) {
    SCRATCH(float, scratch);
    if (f->size == 8) return look_ahead(in, n * 8), in;
    const f32 *values = read_float(f, in, n, scratch);
    EACH(i, n) out[i] = values[i];
    return out;
}

/* Round a strip to at most 4 bytes a value. Returns whether all were finite and in range. */
APART int write_float(const Format *f, const f32 *in, ptrdiff_t n, void *restrict out) {
    u16 *halves = out;
    int32_t room = 0;
    look_ahead(out, n * f->size);
    EACH(i, n) room |= magnitude(f->most) - magnitude(in[i]);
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
    return room >= 0;
}

APART int write_double(const Format *f, const f64 *in, ptrdiff_t n, void *restrict out) {
    SCRATCH(float, scratch);
    if (f->size == 8) {
        int64_t odd = 0;
        look_ahead(out, n * 8);
        EACH(i, n) ((f64 *)out)[i] = in[i], odd |= !(fabs(in[i]) <= DBL_MAX);
        return !odd;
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

/* From the left, with each product and each sum rounded, as NumPy would. Adding to -0 changes no
 * value. bfloat16, the commonest, is quicker for not going by way of the scratch. */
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
                look_ahead(x, n * 2);                                                     \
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
    double gaps, sizes;        /* the sums of the squares of a - b and of b */
} Tally;

APART void tally_exactly(Tally *t, const f64 *a, const f64 *b, ptrdiff_t n, double rtol,
                         double atol) {
    double outside = 0, absolute = t->absolute, relative = t->relative, gaps = 0, sizes = 0;
    double records = 0; /* division is slow, so it waits for a ratio that may be one */
#pragma omp simd reduction(+ : outside, records, gaps, sizes) reduction(max : absolute)
    EACH(i, n) {
        double gap = fabs(a[i] - b[i]), size = fabs(b[i]);
        outside += gap > size * rtol + atol ? 1.0 : 0.0;
        records += gap >= size * relative ? gap : 0.0;
        absolute = MAX(gap, absolute);
        gaps += gap * gap;
        sizes += size * size;
    }
    if (records) {
#pragma omp simd reduction(max : relative)
        EACH(i, n) relative = MAX(fabs((a[i] - b[i]) / b[i]), relative); /* skips 0 / 0 */
    }
    *t = (Tally){t->outside + outside, absolute, relative, t->gaps + gaps, t->sizes + sizes};
}

/* With no tolerance, float32 will do for a strip that comes near neither maximum, and whose squares
 * it can hold. Most are such. Returns whether this one was. */
APART int tally_quickly(Tally *t, const f32 *a, const f32 *b, ptrdiff_t n) {
    float absolute = MIN(t->absolute * 0.999999, FLT_MAX), gaps = 0, sizes = 0;
    float relative = MIN(t->relative * 0.999999, FLT_MAX);
    int32_t outside = 0, records = 0;
#pragma omp simd reduction(+ : outside, records, gaps, sizes)
    EACH(i, n) {
        float gap = fabsf(a[i] - b[i]), size = fabsf(b[i]);
        outside += gap > 0;
        records += (gap > 0) & (gap >= MIN(size * relative, absolute));
        gaps += gap * gap;
        sizes += size * size;
    }
    if (records || !isfinite(gaps + sizes) || sizes < 1e-20f || (outside && gaps < 1e-20f))
        return 0;
    t->outside += outside, t->gaps += gaps, t->sizes += sizes;
    return 1;
}

/* Adds to `t`, whose sums are not finite if a value was not. */
void tally(const Format *of_a, const char *a, const Format *of_b, const char *b, ptrdiff_t count,
           double rtol, double atol, Tally *t) {
    SCRATCH(float, floats[2]);
    SCRATCH(double, doubles[2]);
    int quick = of_a->size <= 2 && of_b->size <= 2 && rtol == 0 && atol == 0;
    STRIPS(at, n, count) {
        const char *x = a + at * of_a->size, *y = b + at * of_b->size;
        if (quick && tally_quickly(t, read_float(of_a, x, n, floats[0]),
                                   read_float(of_b, y, n, floats[1]), n))
            continue;
        tally_exactly(t, read_double(of_a, x, n, doubles[0]), read_double(of_b, y, n, doubles[1]),
                      n, rtol, atol);
    }
}

/* Gives the least, the greatest and the sum, which is not finite if a value was not. */
void summarize(const Format *format, const char *in, ptrdiff_t count, double *figures) {
    SCRATCH(double, scratch);
    double least = INFINITY, most = -INFINITY, sum = 0;
    STRIPS(at, n, count) {
        const f64 *x = read_double(format, in + at * format->size, n, scratch);
#pragma omp simd reduction(min : least) reduction(max : most) reduction(+ : sum)
        EACH(i, n) least = MIN(x[i], least), most = MAX(x[i], most), sum += x[i];
    }
    memcpy(figures, (double[]){least, most, sum}, 3 * sizeof(double));
}

/* Adds one to counts[d] for each |model - base| whose 16 bits from `shift` up are d, and whose
 * higher bits are `above`. Returns whether all were finite. */
int count_digits(const Format *of_model, const char *model, const Format *of_base, const char *base,
                 ptrdiff_t count, ptrdiff_t above, ptrdiff_t shift, uint32_t *restrict counts) {
    SCRATCH(float, scratch[2]);
    SCRATCH(uint32_t, digits);
    uint32_t start = above << 16;
    STRIPS(at, n, count) {
        const f32 *x = read_float(of_model, model + at * of_model->size, n, scratch[0]);
        const f32 *y = read_float(of_base, base + at * of_base->size, n, scratch[1]);
        int32_t room = 0;
        EACH(i, n) {
            int32_t size = magnitude(x[i] - y[i]);
            room |= magnitude(FLT_MAX) - size;
            digits[i] = (size >> shift) - start;
        }
        if (room < 0) return 0;
        EACH(i, n) if (digits[i] < 1 << 16) counts[digits[i]]++;
    }
    return 1;
}

typedef struct {
    Term model;
    const uint8_t *drawn; /* if given, which values are kept, and divided by the density */
    double density, least; /* or else those of that magnitude and over are kept */
} Tuned;

INLINE void weigh_delta(const Tuned *t, ptrdiff_t at, ptrdiff_t n, const f32 *base,
                        float *restrict out) {
    SCRATCH(float, scratch);
    const Format *f = t->model.format;
    const f32 *x = read_float(f, t->model.values + at * f->size, n, scratch);
    const uint8_t *drawn = t->drawn;
    float factor = t->model.factor, density = t->density, least = t->least;
    if (drawn) EACH(i, n) out[i] = (x[i] - base[i]) * (drawn[at + i] != 0) / density * factor;
    else EACH(i, n) out[i] = (x[i] - base[i]) * (fabsf(x[i] - base[i]) >= least) * factor;
}

/* The base, and `scale` times the sum of the weighted deltas; or, if it `elects`, times the mean of
 * those that have the sign of that sum. */
int add_deltas(const Tuned *models, ptrdiff_t length, const Format *of_base, const char *base,
               ptrdiff_t elects, double scale, const Format *to, char *out, ptrdiff_t count) {
    SCRATCH(float, scratch);
    SCRATCH(float, term);
    SCRATCH(float, total);
    SCRATCH(float, sum);
    SCRATCH(float, share);
    STRIPS(at, n, count) {
        const f32 *y = read_float(of_base, base + at * of_base->size, n, scratch);
        EACH(i, n) total[i] = sum[i] = -0.0f, share[i] = 0;
        EACH(k, length) {
            weigh_delta(models + k, at, n, y, term);
            EACH(i, n) total[i] += term[i];
        }
        if (elects) {
            int32_t room = 0;
            EACH(k, length) { /* the strips are in the cache, so this costs less than keeping them */
                float weight = models[k].model.factor;
                weigh_delta(models + k, at, n, y, term);
                EACH(i, n) {
                    float agrees = ((term[i] > 0) == (total[i] >= 0)) & (term[i] != 0);
                    sum[i] += term[i] * agrees, share[i] += agrees * weight;
                }
            }
            EACH(i, n) {
                room |= magnitude(FLT_MAX) - MAX(magnitude(share[i]), magnitude(total[i]));
                total[i] = sum[i] / MAX(share[i], FLT_MIN);
            }
            if (room < 0) return 0;
        }
        EACH(i, n) total[i] = total[i] * (float)scale + y[i];
        if (!write_float(to, total, n, out + at * to->size)) return 0;
    }
    return 1;
}
