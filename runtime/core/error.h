/* Error text, and the checks that every public function shares. */
#ifndef BF_CORE_ERROR_H
#define BF_CORE_ERROR_H

#include <batchfit/status.h>

#if defined(__MINGW32__) && !defined(__clang__)
#define BF_PRINTF(format_at) __attribute__((format(gnu_printf, format_at, (format_at) + 1)))
#elif defined(__GNUC__)
#define BF_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#else
#define BF_PRINTF(format_at)
#endif

#define BF_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Writes the message, unless `error` is NULL. */
void bf_error_write(bf_error *error, const char *format, ...) BF_PRINTF(2);

/* Adds to a string of BF_MESSAGE_BYTES, as far as it fits. */
void bf_message_append(char *message, const char *format, ...) BF_PRINTF(2);

/* A macro, so that the analyser sees which status comes back. */
#define BF_FAIL(error, status, ...) (bf_error_write(error, __VA_ARGS__), (status))

/* Refuses a struct that was not initialised. `last` is its last field, with no padding after it:
 * a field added there would not change the size. When a struct grows, accept the older sizes too.
 */
#define BF_IS_WHOLE(type, pointer, last)                                                           \
    ((pointer)->struct_size >= sizeof(struct {                                                     \
         _Static_assert(offsetof(type, last) + sizeof(((type *)NULL)->last) == sizeof(type),       \
                        #type " must end with " #last);                                            \
         type whole;                                                                               \
     }))

/* Whether a smaller slice can cure it. */
static inline bool bf_is_memory_fault(bf_status status) {
    return status == BF_OUT_OF_MEMORY || status == BF_TOO_LARGE;
}

#endif
