#include "status.h"

#include "error.h"

static const struct {
    const char *name, *text;
} statuses[] = {
    [BF_OK] = {"ok", "ok"},
    [BF_OUT_OF_MEMORY] = {"out_of_memory", "out of memory"},
    [BF_TOO_LARGE] = {"too_large", "too large"},
    [BF_FAILED] = {"failed", "failed"},
    [BF_DEVICE_LOST] = {"device_lost", "device lost"},
    [BF_SKIPPED] = {"skipped", "skipped"},
    [BF_GAVE_UP] = {"gave_up", "gave up"},
    [BF_TORN_UPDATE] = {"torn_update", "torn update"},
    [BF_INTERRUPTED] = {"interrupted", "interrupted"},
    [BF_INVALID_ARGUMENT] = {"invalid_argument", "invalid argument"},
    [BF_POLICY_ERROR] = {"policy_error", "policy error"},
    [BF_STOPPED] = {"stopped", "stopped"},
};

const char *bf_status_text(bf_status status) {
    return (size_t)status < BF_COUNT(statuses) ? statuses[status].text : "unknown status";
}

const char *bf_status_name(bf_status status) {
    return statuses[(size_t)status < BF_COUNT(statuses) ? status : BF_FAILED].name;
}

const char *bf_version(void) {
    return BF_VERSION;
}
