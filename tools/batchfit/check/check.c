/* batchfit check */
#include <stdlib.h>

#include "commands.h"
#include "document.h"
#include "simulate/failure.h"
#include "simulate/offer_flag.h"
#include "situations.h"

static simulator *load(const char *policy, const savings *remedies) {
    phrase error;
    simulator *host = simulator_create(policy, remedies, &error);
    if (!host) complain("%s", error.text);
    return host;
}

/* For each answer that was not followed, the first situation in which that happened, from 1. */
typedef struct {
    int situations[BF_HOOK_COUNT][BF_OBJECTION_COUNT];
} overruled;

static void note_objections(overruled *found, const bf_policy *policy, int index) {
    for (int hook = 0; policy && hook < BF_HOOK_COUNT; hook++)
        for (int i = 0; i < BF_OBJECTION_COUNT; i++)
            if (policy->objections[hook] >> i & 1 && found->situations[hook][i] == 0)
                found->situations[hook][i] = index + 1;
}

static void print_objections(const document *page, const overruled *found) {
    const char *label = "overruled";
    for (int hook = 0; hook < BF_HOOK_COUNT; hook++)
        for (int i = 0; i < BF_OBJECTION_COUNT; i++) {
            if (found->situations[hook][i] == 0) continue;
            situation played = situation_at(found->situations[hook][i] - 1);
            phrase text = phrase_of("%s %s (%s)", bf_hook_names[hook],
                                    bf_objection_text((bf_objection)i), played.description.text);
            document_fact(page, label, text.text);
            label = "";
        }
}

static bool passes(const char *policy, const savings *remedies, int index, overruled *found) {
    situation played = situation_at(index);
    simulator *host = load(policy, remedies);
    if (!host) return false;
    situation_play(&played, host);
    note_objections(found, host->policy, index);
    bool failed = simulator_has_failed(host);
    if (failed) {
        complain("%s", explain_failure(host).text);
        complain("the situation: %s", played.description.text);
    }
    simulator_destroy(host);
    return !failed;
}

static bool passes_all(const char *policy, const savings *remedies, overruled *found) {
    for (int i = 0; i < situation_count(); i++)
        if (!passes(policy, remedies, i, found)) return false;
    return true;
}

static void print_options(const document *page, const bf_options *options) {
    const char *label = "options";
    for (size_t i = 0; bf_option_at(i); i++) {
        if (options->sources[i] != BF_FROM_POLICY) continue;
        char number[BF_NUMBER_BYTES];
        phrase value = phrase_visible(bf_options_show(options, i, number));
        document_fact(page, label, phrase_of("%s = %s", bf_option_at(i)->name, value.text).text);
        label = "";
    }
    if (*label) document_fact(page, label, "none");
}

static phrase list_hooks(const bf_policy *policy) {
    phrase list = phrase_of("%s", policy ? "" : "none");
    for (int hook = 0; policy && hook < BF_HOOK_COUNT; hook++)
        if (policy->hooks[hook])
            list = phrase_of("%s%s%s", list.text, list.text[0] ? ", " : "", bf_hook_names[hook]);
    return list;
}

static bool check_policy(const char *policy, const void *remedies) {
    const document page = {stdout, false};
    simulator *host = load(policy, remedies);
    if (!host) return false;
    overruled found = {0};
    bool passed = !host->policy || passes_all(policy, remedies, &found);
    printf("%s: %s\n", phrase_visible(policy).text, passed ? "ok" : "failed");
    print_options(&page, &host->options);
    document_fact(&page, "hooks", list_hooks(host->policy).text);
    if (passed && host->policy)
        document_fact(&page, "tried in", phrase_counted(situation_count(), "situation").text);
    print_objections(&page, &found);
    fflush(stdout);
    simulator_destroy(host);
    return passed;
}

static int run_check(const arguments *given) {
    savings remedies;
    int code = read_offer_flag(given, &remedies);
    return code == EXIT_SUCCESS ? arguments_try_each(given, check_policy, &remedies) : code;
}

const command check_command = {
    .name = "check",
    .summary = "load policies, and exercise their hooks",
    .details = "Loads each policy, by shipped name or path, and shows the options that it sets.\n"
               "Then its hooks meet simulated faults, with and without memory readings.\n"
               "They are offered PyTorch's remedies, unless --offer names others.",
    .operand_name = "POLICY",
    .needs_operand = true,
    .operand_repeats = true,
    .flags = (const flag[]){OFFER_FLAG, {0}},
    .run = run_check,
};
