#include "causes.h"

static const struct {
    const char *name, *advice, *pytorch_advice;
} causes[BF_CAUSE_COUNT] = {
    [BF_CAUSE_UNKNOWN] = {"unknown", "watch the device's memory from outside, as with nvidia-smi",
                          0},
    [BF_CAUSE_LARGE_SLICE] = {"large_slice", "set profile to spare a restart this search", 0},
    [BF_CAUSE_LEAK] = {"leak", "look for blocks that a step takes and never releases",
                       "look for tensors that outlive their step, as in total_loss += loss "
                       "without .item()"},
    [BF_CAUSE_OTHER_PROCESS] = {"other_process",
                                "end that process, or share with policy=shared_card", 0},
    [BF_CAUSE_FRAGMENTATION] = {"fragmentation", "take long-lived blocks first, and in fewer sizes",
                                "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"},
    [BF_CAUSE_OUTLIER_INPUT] = {"outlier_input", "truncate or filter the largest samples", 0},
    [BF_CAUSE_OPTIMIZER_STATE] = {"optimizer_state",
                                  "use a fused optimizer, or one with less state", 0},
    [BF_CAUSE_MODEL_TOO_LARGE] = {"model_too_large",
                                  "use a smaller model, 16-bit types or more memory", 0},
    [BF_CAUSE_LOWER_LIMIT] = {"lower_limit", "raise the limit again", 0},
    [BF_CAUSE_DRILL] = {"drill", "unset drill before the real run", 0},
    [BF_CAUSE_SAMPLE_TOO_LARGE] = {"sample_too_large", "truncate or filter the largest samples", 0},
    [BF_CAUSE_WHOLE_BATCH] = {"whole_batch", "use a smaller batch, or more memory", 0},
};

const char *bf_cause_name(bf_cause cause) {
    return causes[cause].name;
}

const char *bf_cause_advice(bf_cause cause, bool in_pytorch) {
    bool has_own = in_pytorch && causes[cause].pytorch_advice;
    return has_own ? causes[cause].pytorch_advice : causes[cause].advice;
}
