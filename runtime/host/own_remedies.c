#include "own_remedies.h"

void bf_own_remedies_set_up(bf_own_remedies *own, const bf_remedy *const *remedies) {
    for (int i = 0; remedies && remedies[i]; i++) {
        own->items[i].apply = remedies[i]->apply;
        own->items[i].user = remedies[i]->user;
    }
}

static bf_status change_levels(bf_own_remedies *own, const bf_batch *batch, bool rising) {
    bf_remedy_set helping = {bf_batch_helping(batch, false).bits |
                             bf_batch_helping(batch, true).bits};
    for (int i = 0; i < BF_MAX_REMEDIES; i++) {
        uint8_t level = batch->remedies.levels[i];
        bool changes = rising ? level > own->applied.levels[i] : level < own->applied.levels[i];
        if (!changes || !helping.levels[i]) continue;
        bf_status status =
            own->items[i].apply ? own->items[i].apply(own->items[i].user, level) : BF_OK;
        if (status != BF_OK) return status;
        own->applied.levels[i] = level;
    }
    return BF_OK;
}

/* What frees memory comes before what takes it back. */
bf_status bf_own_remedies_apply(bf_own_remedies *own, const bf_batch *batch) {
    if (own->applied.bits == batch->remedies.bits) return BF_OK;
    bf_status status = change_levels(own, batch, true);
    return status == BF_OK ? change_levels(own, batch, false) : status;
}

int bf_own_remedies_level(const bf_machine *machine, const char *name) {
    int place = bf_remedy_find(&machine->offers.names, name);
    return place < 0 ? 0 : machine->step.batch.remedies.levels[place];
}

bool bf_own_remedies_fail(bf_own_remedies *own, const bf_machine *machine, const char *name) {
    if (bf_own_remedies_level(machine, name) == 0) return false;
    own->failed.levels[bf_remedy_find(&machine->offers.names, name)] = BF_MAX_REMEDY_LEVELS;
    return true;
}
