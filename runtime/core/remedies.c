#include "remedies.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "error.h"
#include "text.h"

static const double MAX_COST = 1000;
static const char SEPARATORS[] = ", \t\r\n";

static const char *const own_names[] = {"recompute",
                                        "offload",
                                        "offload_optimizer",
                                        "single_tensor_update",
                                        "offload_accumulation",
                                        "small_workspace"};

bool bf_remedies_within(bf_remedy_set less, bf_remedy_set more) {
    for (int i = 0; less.bits != 0 && i < BF_MAX_REMEDIES; i++)
        if (less.levels[i] > more.levels[i]) return false;
    return true;
}

bf_remedy_set bf_remedies_joined(bf_remedy_set left, bf_remedy_set right) {
    for (int i = 0; i < BF_MAX_REMEDIES; i++)
        if (right.levels[i] > left.levels[i]) left.levels[i] = right.levels[i];
    return left;
}

bf_remedy_set bf_remedies_capped(bf_remedy_set set, bf_remedy_set most) {
    for (int i = 0; i < BF_MAX_REMEDIES; i++)
        if (set.levels[i] > most.levels[i]) set.levels[i] = most.levels[i];
    return set;
}

int bf_remedy_find(const bf_remedy_names *names, const char *name) {
    for (int i = 0; i < names->count; i++)
        if (bf_text_matches(name, names->items[i])) return i;
    return -1;
}

bool bf_remedy_names_add(bf_remedy_names *names, const char *name, size_t length) {
    if (names->count == BF_MAX_REMEDIES || length == 0 || length > BF_MAX_REMEDY_NAME_BYTES)
        return false;
    char *added = names->items[names->count];
    memcpy(added, name, length);
    added[length] = '\0';
    bool is_valid = strspn(added, "abcdefghijklmnopqrstuvwxyz0123456789_") == length &&
                    strcmp(added, "all") != 0 && strcmp(added, "none") != 0 &&
                    bf_remedy_find(names, added) < 0;
    names->count += is_valid;
    return is_valid;
}

bool bf_remedies_translate(bf_remedy_set *set, const bf_remedy_names *from,
                           const bf_remedy_names *to) {
    bf_remedy_set given = *set;
    bool is_whole = true;
    *set = BF_NO_REMEDIES;
    for (int i = 0; i < BF_MAX_REMEDIES; i++) {
        if (given.levels[i] == 0) continue;
        int place = i < from->count ? bf_remedy_find(to, from->items[i]) : -1;
        if (place >= 0) set->levels[place] = given.levels[i];
        is_whole &= place >= 0;
    }
    return is_whole;
}

const char *bf_remedies_list(const bf_remedy_names *names, bf_remedy_set set, const char *separator,
                             char text[BF_MESSAGE_BYTES]) {
    text[0] = '\0';
    for (int i = 0; i < names->count; i++)
        if (set.levels[i] > 0)
            bf_message_append(text, "%s%s", text[0] ? separator : "", names->items[i]);
    return text;
}

static bf_status check_figures(const bf_remedy *remedy, bf_error *error) {
    const unsigned helps = BF_HELPS_SLICES | BF_HELPS_UPDATE | BF_HELPS_EVALUATION;
    if (!(remedy->cost >= 0 && remedy->cost <= MAX_COST))
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "the cost of the remedy '%.64s' must be from 0 to %g, not %g", remedy->name,
                       MAX_COST, remedy->cost);
    if (remedy->levels < 1 || remedy->levels > BF_MAX_REMEDY_LEVELS)
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "the remedy '%.64s' must have from 1 to %d levels, not %d", remedy->name,
                       BF_MAX_REMEDY_LEVELS, remedy->levels);
    if (!(remedy->flags & helps) || (remedy->flags & ~(helps | BF_BEFORE_SLICING | BF_IF_FASTER)))
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "the remedy '%.64s' must help slices, the update or evaluation, and have no "
                       "unknown flag",
                       remedy->name);
    return BF_OK;
}

static uint8_t mask_if(unsigned condition) {
    return condition ? BF_MAX_REMEDY_LEVELS : 0;
}

bf_status bf_offers_add(bf_offers *offers, const bf_remedy *remedy, bf_error *error) {
    int place = offers->names.count;
    if (!BF_IS_WHOLE(bf_remedy, remedy, user))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "start each remedy from BF_REMEDY_INIT");
    if (place == BF_MAX_REMEDIES)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "a tuner takes at most %d remedies",
                       BF_MAX_REMEDIES);
    if (!remedy->name) return BF_FAIL(error, BF_INVALID_ARGUMENT, "a remedy needs a name");
    if (check_figures(remedy, error) != BF_OK) return BF_INVALID_ARGUMENT;
    if (!bf_remedy_names_add(&offers->names, remedy->name, strlen(remedy->name)))
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "a remedy needs a name of its own, of up to %d small letters, digits and "
                       "underscores, other than all and none; not '%.64s'",
                       BF_MAX_REMEDY_NAME_BYTES, remedy->name);
    struct bf_offer *offer = &offers->items[place];
    offer->cost_permille = llround(remedy->cost * 1000);
    offer->flags = remedy->flags;
    snprintf(offer->unit, sizeof offer->unit, "%s", remedy->unit ? remedy->unit : "levels");
    offers->levels.levels[place] = (uint8_t)remedy->levels;
    offers->for_slices.levels[place] = mask_if(remedy->flags & BF_HELPS_SLICES);
    offers->for_update.levels[place] = mask_if(remedy->flags & BF_HELPS_UPDATE);
    offers->for_evaluation.levels[place] = mask_if(remedy->flags & BF_HELPS_EVALUATION);
    offers->before_slicing.levels[place] = mask_if(remedy->flags & BF_BEFORE_SLICING);
    offers->if_faster.levels[place] = mask_if(remedy->flags & BF_IF_FASTER);
    return BF_OK;
}

bf_status bf_offers_look_up(const bf_offers *offers, const char *name, int *place,
                            bf_error *error) {
    *place = bf_remedy_find(&offers->names, name);
    if (*place >= 0) return BF_OK;
    bf_nearest nearest = {.word = name};
    for (int i = 0; i < offers->names.count; i++)
        bf_nearest_offer(&nearest, offers->names.items[i]);
    for (size_t i = 0; i < BF_COUNT(own_names); i++) {
        if (bf_text_matches(name, own_names[i])) return BF_OK;
        bf_nearest_offer(&nearest, own_names[i]);
    }
    return BF_FAIL(error, BF_INVALID_ARGUMENT, "unknown remedy '%.64s'; did you mean '%s'?", name,
                   nearest.best);
}

static bf_status read_list(const bf_offers *offers, const char *list, bf_remedy_set *mask,
                           bf_error *error) {
    const char *at = list + strspn(list, SEPARATORS);
    if (*at == '\0')
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "remedies is empty; write none to have none");
    for (; *at; at += strspn(at, SEPARATORS)) {
        char name[72];
        size_t length = strcspn(at, SEPARATORS);
        snprintf(name, sizeof name, "%.*s", (int)length, at);
        at += length;
        if (bf_text_matches(name, "all") || bf_text_matches(name, "none"))
            return BF_FAIL(error, BF_INVALID_ARGUMENT, "in remedies, '%s' must stand alone", name);
        int place;
        if (bf_offers_look_up(offers, name, &place, error) != BF_OK) return BF_INVALID_ARGUMENT;
        if (place >= 0) mask->levels[place] = BF_MAX_REMEDY_LEVELS;
    }
    return BF_OK;
}

bf_status bf_offers_allow(bf_offers *offers, const char *option, bf_error *error) {
    bf_remedy_set mask = {bf_text_matches(option, "all") ? UINT64_MAX : 0};
    bool is_list = mask.bits == 0 && !bf_text_matches(option, "none");
    if (is_list && read_list(offers, option, &mask, error) != BF_OK) return BF_INVALID_ARGUMENT;
    offers->allowed = mask;
    return BF_OK;
}
