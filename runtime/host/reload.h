/* Taking a changed policy file into a running job, between its steps.
 *
 * A change is told by the file's bytes, since times are coarse and differ between machines. The new
 * policy is loaded beside the old one, which gives way only once nothing can fail any more. */
#ifndef BF_HOST_RELOAD_H
#define BF_HOST_RELOAD_H

#include <math.h>

#include "host.h"

/* As bf_tuner_reload_policy. */
bf_status bf_reload_now(bf_host *host, bf_error *error);

static inline bool bf_reload_is_on(const bf_host *host) {
    return host->options.reload_seconds < INFINITY && host->watch.source.path[0];
}

/* Before a step, if that is on. Tells whether the policy has been replaced. A file that is wrong
 * gets one warning. Unless the file has changed, it allocates nothing. */
bool bf_reload_if_changed(bf_host *host);

#endif
