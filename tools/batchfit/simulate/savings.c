#include "savings.h"

#include <string.h>

#include "core/text.h"
#include "phrase.h"

enum { USUAL_LEVELS = 8, HELPS_ALL = BF_HELPS_SLICES | BF_HELPS_UPDATE | BF_HELPS_EVALUATION };

static const double ASSUMED_SHARE = 0.5;
static const double MAX_SHARE = 0.99;

typedef struct {
    const char *name;
    double cost, share;
    int levels;
    unsigned flags;
} figures;

/* The costs are those that the Python package states. The shares are round numbers. */
static const figures pytorch[] = {
    {"single_tensor_update", 0.02, 0.5, 1, BF_HELPS_UPDATE},
    {"recompute", 0.35, 0.75, USUAL_LEVELS, BF_HELPS_SLICES},
    {"offload", 0.5, 0.75, USUAL_LEVELS, BF_HELPS_SLICES},
    {"offload_optimizer", 0.8, 0.25, 4, HELPS_ALL},
};

static bf_status add(savings *model, const figures *given, bf_error *error) {
    bf_remedy remedy = BF_REMEDY_INIT;
    remedy.name = given->name;
    remedy.cost = given->cost;
    remedy.levels = given->levels;
    remedy.flags = given->flags;
    bf_status status = bf_offers_add(&model->offers, &remedy, error);
    if (status == BF_OK) model->shares[model->offers.names.count - 1] = given->share;
    return status;
}

savings savings_of_pytorch(void) {
    savings model = {0};
    for (size_t i = 0; i < BF_COUNT(pytorch); i++) add(&model, &pytorch[i], NULL);
    return model;
}

static bf_status add_by_name(savings *model, const char *name, bf_error *error) {
    bf_nearest nearest = {.word = name};
    for (size_t i = 0; i < BF_COUNT(pytorch); i++) {
        if (bf_text_matches(name, pytorch[i].name)) return add(model, &pytorch[i], error);
        bf_nearest_offer(&nearest, pytorch[i].name);
    }
    return BF_FAIL(error, BF_INVALID_ARGUMENT,
                   "unknown remedy '%.64s'; did you mean '%s'? Write your own as name:cost:share",
                   name, nearest.best);
}

bf_status savings_add(savings *model, const char *text, bf_error *error) {
    phrase copy = phrase_of("%s", text);
    char *cost = strchr(copy.text, ':');
    if (!cost) return add_by_name(model, text, error);
    *cost++ = '\0';
    char *share = strchr(cost, ':');
    if (share) *share++ = '\0';
    figures own = {.name = copy.text, .levels = USUAL_LEVELS, .flags = HELPS_ALL};
    if (!share || !bf_text_to_number(cost, &own.cost) || !bf_text_to_number(share, &own.share))
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "write a remedy as name:cost:share, such as spill:0.3:0.5, not '%.64s'",
                       text);
    if (!(own.share >= 0 && own.share <= MAX_SHARE))
        return BF_FAIL(error, BF_INVALID_ARGUMENT,
                       "the share that '%.64s' saves must be from 0 to %g, not %g", own.name,
                       MAX_SHARE, own.share);
    return add(model, &own, error);
}

static double share_in(const savings *model, const char *name, double otherwise) {
    int place = bf_remedy_find(&model->offers.names, name);
    return place < 0 ? otherwise : model->shares[place];
}

savings savings_assume(const bf_offers *offers, const savings *given) {
    const savings usual = savings_of_pytorch();
    savings model = {.offers = *offers};
    for (int i = 0; i < offers->names.count; i++) {
        const char *name = offers->names.items[i];
        model.shares[i] = share_in(given, name, share_in(&usual, name, ASSUMED_SHARE));
    }
    return model;
}

static double extent(const savings *model, bf_remedy_set remedies, int place) {
    int level = remedies.levels[place];
    int top = model->offers.levels.levels[place];
    return level == 0 ? 0 : level >= top ? 1 : (double)level / top;
}

double savings_memory_left(const savings *model, bf_remedy_set remedies, work kind) {
    const bf_remedy_set helping[] = {[WORK_SLICES] = model->offers.for_slices,
                                     [WORK_EVALUATION] = model->offers.for_evaluation,
                                     [WORK_UPDATE] = model->offers.for_update};
    remedies = bf_remedies_masked(remedies, helping[kind]);
    double left = 1;
    for (int i = 0; remedies.bits != 0 && i < BF_MAX_REMEDIES; i++)
        left *= 1 - model->shares[i] * extent(model, remedies, i);
    return left;
}

double savings_slowdown(const savings *model, bf_remedy_set remedies) {
    double times = 1;
    for (int i = 0; remedies.bits != 0 && i < BF_MAX_REMEDIES; i++)
        times += (double)model->offers.items[i].cost_permille / 1000 * extent(model, remedies, i);
    return times;
}
