/* A producer in plain C. A thread computes 0, step, 2 * step and so on, and can be cancelled. */

#define _POSIX_C_SOURCE 200809L
#include <float_array/abi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

typedef struct Callback {
    struct Callback *next;
    void (*function)(void *);
    void *context;
} Callback;

typedef struct {
    fa_tensor tensor; /* first, so that a pointer to it is also a pointer to the Ramp */
    atomic_int references, status, is_cancelled;
    pthread_mutex_t mutex;
    pthread_cond_t done;
    Callback *callbacks;
    int64_t length;
    float step, *values;
} Ramp;

static void retain(fa_tensor *tensor) { ((Ramp *)tensor)->references++; }

static void release(fa_tensor *tensor) {
    Ramp *ramp = (Ramp *)tensor;
    if (--ramp->references) return;
    pthread_cond_destroy(&ramp->done);
    pthread_mutex_destroy(&ramp->mutex);
    free(ramp->values);
    free(ramp);
}

static int32_t wait_for(fa_tensor *tensor, double seconds) {
    Ramp *ramp = (Ramp *)tensor;
    if (seconds == 0) return ramp->status;
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    double limit = end.tv_nsec * 1e-9 + (seconds > 0 && seconds < 1e8 ? seconds : 1e8);
    end.tv_sec += (time_t)limit;
    end.tv_nsec = (long)((limit - (time_t)limit) * 1e9);
    pthread_mutex_lock(&ramp->mutex);
    while (ramp->status == FA_PENDING && !pthread_cond_timedwait(&ramp->done, &ramp->mutex, &end)) {}
    pthread_mutex_unlock(&ramp->mutex);
    return ramp->status;
}

static int32_t subscribe(fa_tensor *tensor, void (*function)(void *), void *context) {
    Ramp *ramp = (Ramp *)tensor;
    Callback *callback = malloc(sizeof *callback);
    if (!callback) return 1;
    pthread_mutex_lock(&ramp->mutex);
    int is_pending = ramp->status == FA_PENDING;
    if (is_pending) *callback = (Callback){ramp->callbacks, function, context};
    if (is_pending) ramp->callbacks = callback;
    pthread_mutex_unlock(&ramp->mutex);
    if (!is_pending) {
        free(callback);
        function(context);
    }
    return 0;
}

static const char *error(fa_tensor *tensor) {
    return ((Ramp *)tensor)->status == FA_CANCELLED ? "The ramp was cancelled." : "The ramp does not fit in memory.";
}

static void cancel(fa_tensor *tensor) { ((Ramp *)tensor)->is_cancelled = 1; }

static void *compute(void *argument) {
    Ramp *ramp = argument;
    int64_t count = 0;
    ramp->values = calloc((size_t)ramp->length + 1, sizeof(float));
    for (; ramp->values && count < ramp->length && !ramp->is_cancelled; count++)
        ramp->values[count] = (float)count * ramp->step;
    ramp->tensor.view.data = ramp->values;

    pthread_mutex_lock(&ramp->mutex);
    ramp->status = !ramp->values ? FA_FAILED : count < ramp->length ? FA_CANCELLED : FA_READY;
    pthread_cond_broadcast(&ramp->done);
    pthread_mutex_unlock(&ramp->mutex);
    for (Callback *callback; (callback = ramp->callbacks); free(callback)) {
        ramp->callbacks = callback->next;
        callback->function(callback->context);
    }
    release(&ramp->tensor);
    return NULL;
}

/* Returns a pending tensor with one reference, or NULL if the work could not start. */
fa_tensor *start_ramp(int64_t length, float step) {
    static const fa_table table = {FA_VERSION, retain, release, wait_for, subscribe, error, cancel};
    Ramp *ramp = length < 0 ? NULL : calloc(1, sizeof *ramp);
    if (!ramp) return NULL;
    ramp->tensor.table = &table;
    ramp->tensor.view = (fa_view){.device = {FA_CPU, 0}, .ndim = 1, .dtype = {FA_FLOAT, 32, 1}, .shape = &ramp->length};
    ramp->references = 2; /* the caller's and the thread's */
    ramp->length = length;
    ramp->step = step;
    pthread_mutex_init(&ramp->mutex, NULL);
    pthread_cond_init(&ramp->done, NULL);
    pthread_t thread;
    if (pthread_create(&thread, NULL, compute, ramp)) {
        ramp->references = 1;
        release(&ramp->tensor);
        return NULL;
    }
    pthread_detach(thread);
    return &ramp->tensor;
}
