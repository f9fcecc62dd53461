/* The C half of the protocol in abi.h: tensors for Python's arrays, and calls on other tensors.
 * sources/foreign/native.py is the Python half.
 *
 * No function of a tensor's table waits for the GIL, unless its caller held the GIL. Otherwise a
 * thread would deadlock with a Python thread that joins it, and be killed if it released an array
 * while the interpreter exits. Work that needs Python is queued instead. A thread of ours starts
 * for that work, and ends when the queue is empty.
 *
 * The library does not link against Python. bridge.py fills in the `py` table, so one build serves
 * every version of Python. */

#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include "bridge_threads.h"
#include <float_array/abi.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>

typedef void *Object; /* PyObject * */

/* The functions of Python and NumPy, in the order of _FUNCTIONS in bridge.py. */
struct {
    void (*incref)(Object), (*decref)(Object);
    Object (*get_attr)(Object, Object), (*call)(Object, ...), (*type)(Object);
    int (*is_subtype)(Object, Object);
    Object (*dict_get)(Object, Object), (*from_long)(long), (*from_double)(double);
    long (*as_long)(Object);
    Object (*new_capsule)(void *, const char *, void (*)(Object));
    void *(*pointer)(Object, const char *);
    Object (*no_memory)(void);
    void (*fetch)(Object *, Object *, Object *), (*restore)(Object, Object, Object);
    void (*normalize)(Object *, Object *, Object *), (*clear)(void), (*unraisable)(Object);
    int (*ensure_gil)(void);
    void (*release_gil)(int);
    void *(*save_thread)(void);
    void (*restore_thread)(void *);
    void *(*own_thread)(void), *(*running_thread)(void);
    Object (*new_array)(Object, Object, int, const intptr_t *, const intptr_t *, const void *, int, Object);
    int (*set_base)(Object, Object);
} py;

/* Objects that are never freed. Python sets each one by its name. */
Object None, True, ndarray_type, array_type, codes, dtypes;
Object name_source, name_node, name_frozen, name_cached, name_start, name_cancel;
Object hook_export, hook_import, hook_wrap, hook_wait, hook_failed, hook_raise, hook_to_dict, hook_to_map;
size_t object_header_size;

/* The fields of an ndarray that follow the object header. They are part of NumPy's ABI. */
typedef struct { char *data; int ndim; intptr_t *shape, *strides; Object base, dtype; } NDArray;
static NDArray *fields(Object values) { return (NDArray *)((char *)values + object_header_size); }

enum { MAX_RANK = 64 };

/* ---- Calling Python ---- */

static Object call(Object function, Object first, Object second) {
    Object volatile result;
    WITHOUT_UNWINDING(result = py.call(function, first, second, NULL));
    return result;
}

/* PyGILState_Check would be simpler, but it is always true once a subinterpreter has existed. */
static bool has_gil(void) {
    void *running = py.running_thread();
    return running && running == py.own_thread();
}

static void *drop_gil(void) { return has_gil() ? py.save_thread() : NULL; }
static void retake_gil(void *thread) { if (thread) WITHOUT_UNWINDING(py.restore_thread(thread)); }

/* Calls an object, or its method `name`, where no caller could receive an exception. */
static void call_unraisable(Object object, Object name) {
    Object type, value, traceback;
    py.fetch(&type, &value, &traceback);
    Object function = name ? py.get_attr(object, name) : (py.incref(object), object);
    Object result = function ? call(function, NULL, NULL) : NULL;
    if (!result) py.unraisable(object);
    py.decref(result), py.decref(function);
    py.restore(type, value, traceback);
}

/* ---- The queue of work that needs the GIL ---- */

typedef struct Task { struct Task *next; void (*run)(void *); void *argument; } Task;

/* The mutex guards these variables. It is never held while taking the GIL. */
static Task *queue, **queue_end = &queue;
static bool is_draining, is_closed;
static unsigned forks;

static void after_fork(void) { is_draining = false, forks++, unlock(); }
void bridge_open(void) { watch_forks(); }

static void drain(void) {
    int state = py.ensure_gil();
    for (;;) {
        lock();
        Task *task = queue;
        if (!task) is_draining = false;
        else if (!(queue = task->next)) queue_end = &queue;
        unlock();
        if (!task) break;
        task->run(task->argument);
        free(task);
    }
    py.release_gil(state);
}

/* Queues `run(argument)`. Once the interpreter exits, the work is dropped and its objects leak. */
static void post(void (*run)(void *), void *argument) {
    Task *task = malloc(sizeof *task);
    if (!task) abort(); /* no caller could report it, and a reader would wait forever */
    *task = (Task){NULL, run, argument};
    lock();
    bool must_start = !is_closed && !is_draining;
    if (is_closed) free(task);
    else *queue_end = task, queue_end = &task->next, is_draining = true;
    unlock();
    if (must_start && !start_thread()) lock(), is_draining = false, unlock(); /* the next task tries again */
}

/* Refuses further work, and returns whether queued work is still running. */
int bridge_close(void) {
    lock();
    is_closed = true;
    bool busy = is_draining;
    unlock();
    return busy;
}

/* ---- Tensors for Python's arrays ---- */

/* A callback, or a blocked thread. A thread's entry is on its stack, and has a condition. */
typedef struct Reader {
    struct Reader *next;
    void (*callback)(void *);
    void *context;
    Condition *condition;
} Reader;

typedef struct {
    fa_tensor tensor;
    atomic_long references;
    atomic_int status;
    Object array, source; /* what was exported */
    Object owner;         /* the ndarray, or the Python producer that will supply it */
    bool has_producer;    /* if so, the producer also owns this struct and the message */
    const char *message;
    bool is_started; /* the mutex guards this field and the next two */
    unsigned forks;
    Reader *readers;
    int64_t sizes[]; /* the shape, then the strides */
} Export;

static void retain(fa_tensor *tensor) { atomic_fetch_add(&((Export *)tensor)->references, 1); }

/* Takes the mutex. In a forked child, forgets the parent's readers and its request to start. */
static void lock_export(Export *self) {
    lock();
    if (self->forks != forks) self->forks = forks, self->readers = NULL, self->is_started = false;
}

/* Releases the mutex, wakes the blocked threads, and runs the callbacks. */
static void unlock_and_notify(Export *self) {
    Reader *callbacks = NULL;
    for (Reader *reader; (reader = self->readers);) {
        self->readers = reader->next;
        if (reader->condition) wake(reader->condition);
        else reader->next = callbacks, callbacks = reader;
    }
    unlock();
    void *thread = callbacks ? drop_gil() : NULL; /* a callback may take a lock of its own */
    for (Reader *reader; (reader = callbacks); free(reader)) callbacks = reader->next, reader->callback(reader->context);
    retake_gil(thread);
}

static void destroy(void *tensor) {
    Export *self = tensor;
    if (self->has_producer) lock_export(self), unlock_and_notify(self);
    Object array = self->array, source = self->source, owner = self->owner;
    if (!self->has_producer) free(self);
    WITHOUT_UNWINDING((py.decref(array), py.decref(source), py.decref(owner)));
}

static void release(fa_tensor *tensor) {
    if (atomic_fetch_sub(&((Export *)tensor)->references, 1) > 1) return;
    if (has_gil()) destroy(tensor);
    else post(destroy, tensor);
}

static void run_start(void *self) { call_unraisable(((Export *)self)->owner, name_start), release(self); }
static void run_cancel(void *self) { call_unraisable(((Export *)self)->owner, name_cancel), release(self); }

/* Asks the producer for the values, the first time that a reader shows interest. */
static void start(Export *self) {
    lock_export(self);
    bool is_first = !self->is_started && self->status == FA_PENDING;
    self->is_started = true;
    unlock();
    if (is_first) retain(&self->tensor), post(run_start, self);
}

static int32_t wait_for_export(fa_tensor *tensor, double seconds) {
    Export *self = (Export *)tensor;
    if (self->status != FA_PENDING) return self->status;
    start(self);
    if (seconds == 0) return self->status;
    double deadline = seconds > 0 && seconds < 1e8 ? now() + seconds : INFINITY;
    Condition condition = NEW_CONDITION;
    void *thread = drop_gil();
    lock_export(self);
    Reader reader = {self->readers, NULL, NULL, &condition};
    self->readers = &reader;
    while (self->status == FA_PENDING && wait_until(&condition, deadline)) {}
    for (Reader **link = &self->readers; *link; link = &(*link)->next)
        if (*link == &reader) { *link = reader.next; break; }
    unlock();
    destroy_condition(&condition);
    retake_gil(thread);
    return self->status;
}

static int32_t subscribe(fa_tensor *tensor, void (*callback)(void *), void *context) {
    Export *self = (Export *)tensor;
    Reader *reader = malloc(sizeof *reader);
    if (!reader) return 1;
    start(self);
    lock_export(self);
    bool is_pending = self->status == FA_PENDING;
    if (is_pending) *reader = (Reader){self->readers, callback, context, NULL}, self->readers = reader;
    unlock();
    if (!is_pending) free(reader), callback(context);
    return 0;
}

static const char *error(fa_tensor *tensor) { return ((Export *)tensor)->message; }

static void cancel(fa_tensor *tensor) {
    if (((Export *)tensor)->status != FA_PENDING) return;
    retain(tensor);
    if (has_gil()) run_cancel(tensor);
    else post(run_cancel, tensor);
}

static const fa_table table = {FA_VERSION, retain, release, wait_for_export, subscribe, error, cancel};

/* `code` is a DLPack type code plus 256 times the width in bits. */
static Export *new_export(Object array, Object source, Object owner, int ndim, const intptr_t *shape, long code) {
    Export *self = malloc(sizeof *self + 2 * ndim * sizeof(int64_t));
    if (!self) return py.no_memory();
    fa_view view = {NULL, {FA_CPU, 0}, ndim, {code & 255, code >> 8, 1}, self->sizes, self->sizes + ndim, 0};
    *self = (Export){{&table, view}, 1, FA_PENDING, array, source, owner, false, ""};
    for (int axis = 0; axis < ndim; axis++) self->sizes[axis] = shape[axis];
    py.incref(array), py.incref(source), py.incref(owner);
    return self;
}

/* Points the tensor at an ndarray. Returns false if a stride is not a whole number of elements. */
static bool set_values(Export *self, Object values) {
    NDArray *array = fields(values);
    int shift = __builtin_ctz(self->tensor.view.dtype.bits / 8); /* dividing is far slower */
    self->tensor.view.data = array->data;
    for (int axis = 0; axis < array->ndim; axis++) {
        if (array->strides[axis] & ((1 << shift) - 1)) return false;
        self->sizes[array->ndim + axis] = array->strides[axis] >> shift;
    }
    return true;
}

/* Returns a ready tensor, or NULL with no exception if the dtype or the strides need Python. */
static fa_tensor *export_values(Object array, Object source, Object values) {
    Object code = py.dict_get(codes, fields(values)->dtype);
    Export *self = code ? new_export(array, source, values, fields(values)->ndim, fields(values)->shape, py.as_long(code)) : NULL;
    if (self && set_values(self, values)) return atomic_init(&self->status, FA_READY), &self->tensor;
    if (self) destroy(self), self = NULL;
    return py.clear(), NULL;
}

static fa_tensor *tensor_in(Object capsule) { return py.pointer(capsule, FA_CAPSULE_NAME); }
static void release_capsule(Object capsule) { fa_tensor *tensor = tensor_in(capsule); tensor->table->release(tensor); }
static void free_handle(Object handle) { free(py.pointer(handle, NULL)); }

static Object capsule_of(fa_tensor *tensor) {
    Object capsule = py.new_capsule(tensor, FA_CAPSULE_NAME, release_capsule);
    if (capsule) tensor->table->retain(tensor);
    return capsule;
}

/* Returns a capsule for a ready array, or None if the ndarray has to be copied first. */
Object bridge_export_ready(Object array, Object source, Object values) {
    fa_tensor *tensor = export_values(array, source, values);
    if (!tensor) return py.incref(None), None;
    Object capsule = capsule_of(tensor);
    return release(tensor), capsule;
}

/* Returns a capsule for a pending array. `keep(handle)` gives the producer its handle. */
Object bridge_export_pending(Object array, Object source, Object producer, Object keep, int ndim, const intptr_t *shape, long code) {
    Export *self = new_export(array, source, producer, ndim, shape, code);
    if (!self) return NULL;
    Object handle = py.new_capsule(self, NULL, free_handle);
    self->has_producer = handle;
    Object kept = handle ? call(keep, handle, NULL) : NULL;
    Object capsule = kept ? capsule_of(&self->tensor) : NULL;
    release(&self->tensor), py.decref(kept), py.decref(handle);
    return capsule;
}

/* Sets the outcome of a pending tensor, if it has none. The producer keeps `values` and `message`
 * alive. Returns 0 if the ndarray has to be copied first. */
int bridge_set_outcome(Object handle, int status, Object values, const char *message) {
    Export *self = py.pointer(handle, NULL);
    lock_export(self);
    bool is_usable = self->status != FA_PENDING || status != FA_READY || set_values(self, values);
    if (self->status != FA_PENDING || !is_usable) unlock();
    else self->message = message, self->status = status, unlock_and_notify(self);
    return is_usable;
}

/* ---- Python's calls on any tensor. Python has checked the capsule and the version. ---- */

int bridge_wait(Object capsule, double seconds) {
    fa_tensor *tensor = tensor_in(capsule);
    void *thread = seconds ? py.save_thread() : NULL;
    int status = tensor->table->wait(tensor, seconds);
    retake_gil(thread);
    return status;
}

const char *bridge_error(Object capsule) { return tensor_in(capsule)->table->error(tensor_in(capsule)); }
void bridge_cancel(Object capsule) { tensor_in(capsule)->table->cancel(tensor_in(capsule)); }

static void run_callback(void *callback) { call_unraisable(callback, NULL), py.decref(callback); }
static void post_callback(void *callback) { post(run_callback, callback); }

int bridge_subscribe(Object capsule, Object callback) {
    fa_tensor *tensor = tensor_in(capsule);
    py.incref(callback);
    int failed = tensor->table->subscribe(tensor, post_callback, callback);
    if (failed) py.decref(callback);
    return failed;
}

/* Returns a read-only ndarray on a ready tensor's memory, whose base holds the capsule. */
Object bridge_values(Object capsule, Object dtype, Object base) {
    const fa_view *view = &tensor_in(capsule)->view;
    intptr_t shape[MAX_RANK], strides[MAX_RANK];
    for (int axis = 0; axis < view->ndim; axis++) {
        shape[axis] = view->shape[axis];
        if (view->strides) strides[axis] = view->strides[axis] * (view->dtype.bits / 8);
    }
    /* Only an empty tensor has no address. Given NULL, NumPy would allocate. */
    const char *data = view->data ? (const char *)view->data + view->byte_offset : (const char *)64;
    py.incref(dtype);
    Object values = py.new_array(ndarray_type, dtype, view->ndim, shape, view->strides ? strides : NULL, data, 0, NULL);
    if (values && (py.incref(base), py.set_base(values, base))) py.decref(values), values = NULL;
    return values;
}

/* ---- fa_python_api. The fast paths handle arrays in memory, and Python does the rest. ---- */

/* Returns whether an attribute is this very object. */
static bool attribute_is(Object object, Object name, Object expected) {
    Object found = py.get_attr(object, name);
    if (!found) py.clear();
    py.decref(found);
    return found == expected;
}

/* Takes the tensor out of a new reference to a capsule, to None, or to nothing. */
static fa_tensor *take_tensor(Object capsule) {
    fa_tensor *tensor = capsule && capsule != None ? tensor_in(capsule) : NULL;
    if (tensor) tensor->table->retain(tensor);
    py.decref(capsule);
    return tensor;
}

static fa_tensor *from_python(Object array) {
    fa_tensor *tensor = NULL;
    Object type = py.type(array);
    if (py.is_subtype(type, array_type) && attribute_is(array, name_node, None)) {
        Object source = py.get_attr(array, name_source);
        Object values = source ? py.get_attr(source, name_cached) : NULL;
        if (!values) py.clear();
        else if (values != None && attribute_is(source, name_frozen, True)) tensor = export_values(array, source, values);
        py.decref(values), py.decref(source);
    }
    py.decref(type);
    return tensor ? tensor : take_tensor(call(hook_export, array, NULL));
}

/* Returns the NumPy dtype of a tensor that is ready and needs no further check, or else NULL. */
static Object dtype_if_simple(fa_tensor *tensor) {
    const fa_view *view = &tensor->view;
    if (tensor->table->version != FA_VERSION || view->device.device_type != FA_CPU) return NULL;
    if (view->ndim < 0 || view->ndim > MAX_RANK || view->dtype.lanes != 1) return NULL;
    Object code = py.from_long(view->dtype.code + 256 * view->dtype.bits);
    Object dtype = code ? py.dict_get(dtypes, code) : (py.clear(), NULL);
    py.decref(code);
    if (!dtype || tensor->table->wait(tensor, 0) != FA_READY || !view->data) return NULL;
    return ((uintptr_t)view->data + view->byte_offset) & (view->dtype.bits / 8 - 1) ? NULL : dtype;
}

static Object to_python(fa_tensor *tensor) {
    Export *ours = tensor->table == &table ? (Export *)tensor : NULL;
    /* An array that was donated to an op in the meantime has another source. */
    if (ours && ours->array != None && attribute_is(ours->array, name_source, ours->source))
        return py.incref(ours->array), ours->array;
    Object capsule = capsule_of(tensor), dtype = capsule ? dtype_if_simple(tensor) : NULL;
    Object values = dtype ? bridge_values(capsule, dtype, capsule) : NULL;
    Object result = values ? call(hook_wrap, values, NULL) : capsule && !dtype ? call(hook_import, capsule, NULL) : NULL;
    py.decref(values), py.decref(capsule);
    return result;
}

static Object map_from_python(Object mapping) { return call(hook_to_dict, mapping, NULL); }
static Object map_to_python(Object dict) { return call(hook_to_map, dict, NULL); }

/* Calls a hook with the tensor's Python producer if it has one, or else with a capsule. */
static Object call_on_tensor(Object hook, fa_tensor *tensor, Object argument) {
    if (tensor->table == &table && ((Export *)tensor)->has_producer) return call(hook, ((Export *)tensor)->owner, argument);
    Object capsule = capsule_of(tensor), result = capsule ? call(hook, capsule, argument) : NULL;
    return py.decref(capsule), result;
}

/* Clears the current exception, and returns a tensor that has failed with it. Returns NULL with
 * another exception if Python could not run, as at its recursion limit. */
static fa_tensor *export_exception(void) {
    Object type, value, traceback;
    py.fetch(&type, &value, &traceback), py.normalize(&type, &value, &traceback);
    fa_tensor *failed = take_tensor(call(hook_failed, value, NULL));
    py.decref(type), py.decref(value), py.decref(traceback);
    return failed;
}

static fa_tensor *wait_in_python(fa_tensor *tensor, double seconds) {
    lock();
    bool is_exiting = is_closed;
    unlock();
    if (!is_exiting && py.own_thread()) {
        int volatile state;
        WITHOUT_UNWINDING(state = py.ensure_gil());
        Object type, value, traceback; /* a destructor may wait while an exception is set */
        py.fetch(&type, &value, &traceback);
        Object limit = seconds < 0 ? (py.incref(None), None) : py.from_double(seconds);
        Object result = limit ? call_on_tensor(hook_wait, tensor, limit) : NULL;
        fa_tensor *interrupt = result ? NULL : export_exception();
        if (!result && !interrupt) interrupt = export_exception(); /* after a second signal */
        py.decref(result), py.decref(limit);
        py.restore(type, value, traceback), py.release_gil(state);
        if (result || interrupt) return interrupt;
    }
    void *thread = drop_gil();
    tensor->table->wait(tensor, seconds);
    retake_gil(thread);
    return NULL;
}

static void set_error(fa_tensor *tensor) { py.decref(call_on_tensor(hook_raise, tensor, NULL)); }

Object bridge_api(void) {
    static fa_python_api api = {FA_VERSION, from_python, to_python, map_from_python, map_to_python, wait_in_python, set_error};
    return py.new_capsule(&api, FA_PYTHON_API_NAME, NULL);
}
