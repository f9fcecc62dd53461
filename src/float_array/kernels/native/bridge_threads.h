/* The threads, the one mutex and the conditions of bridge.c, for Windows and for POSIX.
 *
 * `wait_until` needs the mutex, and returns false once the deadline, a time of `now`, has passed.
 * A deadline of INFINITY means no limit. */

#include <math.h>
#include <stdbool.h>

static void drain(void);      /* what a new thread runs */
static void after_fork(void); /* runs in the child, with the mutex held */

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

/* At exit, Python ends a daemon thread that asks for the GIL, but Windows does not unwind it. */
#define WITHOUT_UNWINDING(statement) do { statement; } while (0)

static SRWLOCK mutex = SRWLOCK_INIT;
static void lock(void) { AcquireSRWLockExclusive(&mutex); }
static void unlock(void) { ReleaseSRWLockExclusive(&mutex); }

typedef CONDITION_VARIABLE Condition;
#define NEW_CONDITION CONDITION_VARIABLE_INIT
static void wake(Condition *condition) { WakeConditionVariable(condition); }
static void destroy_condition(Condition *condition) {}

static double now(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&per_second);
    return (double)ticks.QuadPart / per_second.QuadPart;
}

static bool wait_until(Condition *condition, double deadline) {
    double milliseconds = (deadline - now()) * 1e3;
    if (milliseconds <= 0) return false;
    SleepConditionVariableSRW(condition, &mutex, milliseconds < 1e9 ? (DWORD)milliseconds + 1 : 1000000000, 0);
    return true;
}

static DWORD WINAPI run_thread(void *unused) { return drain(), 0; }

static bool start_thread(void) {
    HANDLE thread = CreateThread(NULL, 0, run_thread, NULL, 0, NULL);
    if (thread) CloseHandle(thread);
    return thread;
}

static void watch_forks(void) {}
#else
#include <pthread.h>
#include <sys/time.h>
#include <unistd.h>

/* At exit, Python before 3.14 ends a daemon thread that asks for the GIL with pthread_exit. That
 * would unwind our C++ caller, and abort the process. So such a thread sleeps instead. */
static void sleep_forever(void *unused) { for (;;) pause(); }
#define WITHOUT_UNWINDING(statement) \
    do { pthread_cleanup_push(sleep_forever, NULL); statement; pthread_cleanup_pop(0); } while (0)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

typedef pthread_cond_t Condition;
#define NEW_CONDITION PTHREAD_COND_INITIALIZER
static void wake(Condition *condition) { pthread_cond_signal(condition); }
static void destroy_condition(Condition *condition) { pthread_cond_destroy(condition); }

static double now(void) {
    struct timeval time;
    gettimeofday(&time, NULL); /* macOS has no monotonic clock for conditions */
    return time.tv_sec + time.tv_usec * 1e-6;
}

static bool wait_until(Condition *condition, double deadline) {
    if (deadline == INFINITY) return !pthread_cond_wait(condition, &mutex);
    struct timespec end = {(time_t)deadline, (long)((deadline - (time_t)deadline) * 1e9)};
    return !pthread_cond_timedwait(condition, &mutex, &end);
}

static void *run_thread(void *unused) { return drain(), NULL; }

static bool start_thread(void) {
    pthread_t thread;
    return !pthread_create(&thread, NULL, run_thread, NULL) && (pthread_detach(thread), true);
}

static void register_fork_hooks(void) { pthread_atfork(lock, unlock, after_fork); }

/* Two threads may load the library at the same time. */
static void watch_forks(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_hooks);
}
#endif
