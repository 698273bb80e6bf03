#include <batchfit/status.h>

const char *bf_status_text(bf_status status) {
    switch (status) {
    case BF_OK: return "ok";
    case BF_OUT_OF_MEMORY: return "out of memory";
    case BF_TOO_LARGE: return "too large";
    case BF_FAILED: return "failed";
    case BF_DEVICE_LOST: return "device lost";
    case BF_SKIPPED: return "skipped";
    case BF_GAVE_UP: return "gave up";
    case BF_TORN_UPDATE: return "torn update";
    case BF_INTERRUPTED: return "interrupted";
    case BF_INVALID_ARGUMENT: return "invalid argument";
    case BF_POLICY_ERROR: return "policy error";
    }
    return "unknown status";
}

const char *bf_version(void) {
    return BF_VERSION;
}
