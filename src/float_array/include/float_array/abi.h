/* The float-array protocol: how to share a tensor whose values may not be computed yet.
 *
 * This header has only types and constants, so there is nothing to link to. A producer fills in an
 * fa_tensor and implements its fa_table. A consumer calls the functions of the table.
 *
 * In Python, a producer is an object with a method `__float_array__()`. The method does not wait
 * for the values, and returns a PyCapsule named FA_CAPSULE_NAME that points to an fa_tensor. The
 * capsule owns one reference, which its destructor releases. A consumer calls `retain` to keep the
 * tensor for longer than the capsule, and never renames the capsule.
 */
#ifndef FLOAT_ARRAY_ABI_H
#define FLOAT_ARRAY_ABI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FA_VERSION 1
#define FA_CAPSULE_NAME "float_array.tensor"
#define FA_FOREVER (-1.0)

/* The status of a tensor. It changes at most once, from FA_PENDING to any other. */
enum {
    FA_PENDING = 0,
    FA_READY = 1,
    FA_FAILED = 2,    /* the producer reported an error */
    FA_CANCELLED = 3, /* the producer stopped because a consumer asked it to */
    FA_DROPPED = 4    /* the producer is gone, and gave no result */
};

/* DLPack's numbers for device types and type codes. Its float8 codes, 7 to 14, are valid too. */
enum { FA_CPU = 1 };
enum { FA_INT = 0, FA_UINT = 1, FA_FLOAT = 2, FA_BFLOAT = 4, FA_COMPLEX = 5, FA_BOOL = 6 };

typedef struct { int32_t device_type, device_id; } fa_device;
typedef struct { uint8_t code, bits; uint16_t lanes; } fa_dtype;

/* The shape, dtype and memory of a tensor, with the layout of DLPack's DLTensor.
 *
 * `data`, `strides` and `byte_offset` may be read only after `wait` has returned FA_READY. The
 * other fields are set from the start. The values are aligned for their dtype, and nobody writes
 * to them from then until the last reference is released. */
typedef struct {
    const void *data;
    fa_device device; /* {FA_CPU, 0}: version 1 has no other device */
    int32_t ndim;
    fa_dtype dtype; /* `lanes` is 1, and `bits` is a multiple of 8 */
    const int64_t *shape;
    const int64_t *strides; /* in elements, possibly negative or zero; NULL means C order */
    uint64_t byte_offset;   /* from `data` to the first element */
} fa_view;

typedef struct fa_tensor fa_tensor;

/* Any thread that holds a reference may call these functions, with or without Python's GIL. They
 * must not throw, and only `wait` may block. */
typedef struct {
    /* The first field in every version. A consumer must refuse a version that it does not know,
     * before it uses any other field of the table or of the tensor. */
    uint32_t version;

    /* Adds a reference. */
    void (*retain)(fa_tensor *self);

    /* Removes a reference. The last release frees the tensor and its values. */
    void (*release)(fa_tensor *self);

    /* Blocks while the tensor is pending, for at most `seconds`, and returns the status. Zero
     * seconds only polls, and a negative number means no limit. A lazy producer starts its work
     * at the first call of `wait` or `subscribe`. */
    int32_t (*wait)(fa_tensor *self, double seconds);

    /* Calls `callback(context)` once, when the tensor is no longer pending or is freed while pending.
     * The call is on any thread, with no lock held, and may come before `subscribe` returns. A
     * subscription is not a reference: a callback that uses the tensor needs one, and may release
     * it. Returns 0, or another number if resources ran out and there will be no call. */
    int32_t (*subscribe)(fa_tensor *self, void (*callback)(void *context), void *context);

    /* Returns a UTF-8 message that lives as long as the tensor. Call it only after `wait` has
     * returned FA_FAILED, FA_CANCELLED or FA_DROPPED. */
    const char *(*error)(fa_tensor *self);

    /* Asks the producer to stop, on behalf of all consumers. The status may become FA_CANCELLED
     * now or later. The producer may also ignore the request. */
    void (*cancel)(fa_tensor *self);
} fa_table;

/* A producer usually makes this the first field of a larger struct. */
struct fa_tensor {
    const fa_table *table;
    fa_view view;
};

/* Conversions that the float_array package offers to extension modules. The protocol does not
 * need them. `float_array._c_api()` returns this table in a PyCapsule named FA_PYTHON_API_NAME.
 * Later versions only add fields at the end.
 *
 * Each `void *` is a PyObject *. Results are new references, or NULL with a Python exception set.
 * Arguments are borrowed. All functions but `wait` need the GIL. */
#define FA_PYTHON_API_NAME "float_array.python_api"

typedef struct {
    uint32_t version;

    /* Converts any array. Returns NULL with no exception if the object is not an array. */
    fa_tensor *(*from_python)(void *array);
    void *(*to_python)(fa_tensor *tensor);

    /* Returns a dict of arrays for `from_python`, or None if the object is not a mapping. */
    void *(*map_from_python)(void *mapping);
    void *(*map_to_python)(void *dict);

    /* Waits like the table's `wait`, but may return early. On a Python thread it releases the GIL
     * and runs signal handlers. Returns NULL, or a failed tensor with the exception that ended
     * the wait, such as KeyboardInterrupt. */
    fa_tensor *(*wait)(fa_tensor *tensor, double seconds);

    /* Sets the Python exception that belongs to a failed tensor. */
    void (*set_error)(fa_tensor *tensor);
} fa_python_api;

#ifdef __cplusplus
}
#endif

#endif
