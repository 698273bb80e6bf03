/* The host back end, which also stands behind every function that another leaves NULL. */
#ifndef BF_MEMORY_BACKEND_H
#define BF_MEMORY_BACKEND_H

#include <batchfit/backend.h>

/* Copies `given`, which may be NULL, and fills in the host's functions. */
bf_status bf_backend_complete(const bf_backend *given, bf_backend *complete, bf_error *error);

#endif
