#ifndef BF_CORE_STATUS_H
#define BF_CORE_STATUS_H

#include <batchfit/status.h>

/* One word, as journals and Lua spell it. A value that is no status counts as BF_FAILED. */
const char *bf_status_name(bf_status status);

#endif
