#include "arguments.h"

#include <stdlib.h>
#include <string.h>

#include "core/text.h"

int refuse_usage(const arguments *given, phrase problem) {
    complain("%s", problem.text);
    fprintf(stderr, "Try 'batchfit %s%s--help'.\n", given ? given->command->name : "",
            given ? " " : "");
    return EXIT_USAGE;
}

const char *arguments_flag(const arguments *given, const char *name, int index) {
    for (const argument *item = given->items; item < given->items + given->count; item++)
        if (item->flag && strcmp(item->flag->name, name) == 0 && index-- == 0) return item->value;
    return NULL;
}

const char *arguments_operand(const arguments *given, int index) {
    for (const argument *item = given->items; item < given->items + given->count; item++)
        if (!item->flag && index-- == 0) return item->value;
    return NULL;
}

int arguments_try_each(const arguments *given,
                       bool (*passes)(const char *operand, const void *context),
                       const void *context) {
    bool passed = true;
    const char *operand;
    for (int i = 0; (operand = arguments_operand(given, i)); i++)
        passed &= passes(operand, context);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}

static void print_help(const command *chosen) {
    printf("Usage: batchfit %s%s", chosen->name, chosen->flags->name ? " [flags]" : "");
    if (chosen->operand_name)
        printf(chosen->needs_operand ? " %s%s" : " [%s]%s", chosen->operand_name,
               chosen->operand_repeats ? "..." : "");
    printf("\n\n%s\n\n", chosen->details);
    for (const flag *each = chosen->flags; each->name; each++)
        printf("  %-16s%s\n",
               phrase_of("%s %s", each->name, each->value_name ? each->value_name : "").text,
               each->help);
    printf("  %-16s%s\n", "-h, --help", "print this help");
}

static bool asks_for_help(int count, char **words) {
    for (int i = 0; i < count && strcmp(words[i], "--") != 0; i++)
        if (strcmp(words[i], "--help") == 0 || strcmp(words[i], "-h") == 0) return true;
    return false;
}

static const flag *find_flag(const arguments *given, const char *word) {
    phrase name = phrase_of("%.*s", (int)strcspn(word, "="), word);
    bf_nearest nearest = {.word = name.text};
    for (const flag *each = given->command->flags; each->name; each++) {
        if (strcmp(each->name, name.text) == 0) return each;
        bf_nearest_offer(&nearest, each->name);
    }
    bf_nearest_offer(&nearest, "--help");
    refuse_usage(given,
                 phrase_of("unknown flag '%.64s'; did you mean '%s'?", name.text, nearest.best));
    return NULL;
}

/* Gives the number of words that it took, or 0 after a complaint. `next` may be NULL. */
static int take_flag(arguments *given, const char *word, const char *next) {
    const flag *found = find_flag(given, word);
    if (!found) return 0;
    const char *equals = strchr(word, '=');
    bool takes_next = found->value_name && !equals && next && strncmp(next, "--", 2) != 0;
    const char *value = equals ? equals + 1 : takes_next ? next : "";
    if (!found->value_name && equals) {
        refuse_usage(given, phrase_of("%s takes no value", found->name));
    } else if (found->value_name && *value == '\0') {
        refuse_usage(given, phrase_of("%s needs its %s", found->name, found->value_name));
    } else if (found->value_name && !found->repeats && arguments_flag(given, found->name, 0)) {
        refuse_usage(given, phrase_of("%s is given twice", found->name));
    } else {
        given->items[given->count++] = (argument){found, found->value_name ? value : found->name};
        return 1 + takes_next;
    }
    return 0;
}

static bool take_words(arguments *given, int count, char **words) {
    bool flags_ended = false;
    for (int i = 0, taken; i < count; i += taken) {
        taken = 1;
        if (flags_ended || words[i][0] != '-' || words[i][1] == '\0')
            given->items[given->count++] = (argument){NULL, words[i]};
        else if (strcmp(words[i], "--") == 0)
            flags_ended = true;
        else
            taken = take_flag(given, words[i], i + 1 < count ? words[i + 1] : NULL);
        if (taken == 0) return false;
    }
    return true;
}

static int check_operands_and_run(const arguments *given) {
    const command *chosen = given->command;
    if (chosen->needs_operand && !arguments_operand(given, 0))
        return refuse_usage(given, phrase_of("%s needs a %s", chosen->name, chosen->operand_name));
    const char *extra = arguments_operand(given, chosen->operand_name ? 1 : 0);
    if (extra && !chosen->operand_repeats)
        return refuse_usage(given, phrase_of("unexpected argument '%.200s'", extra));
    return chosen->run(given);
}

int command_run(const command *chosen, int count, char **words) {
    if (asks_for_help(count, words)) {
        print_help(chosen);
        return EXIT_SUCCESS;
    }
    arguments given = {chosen, allocate((size_t)count + 1, sizeof(argument)), 0};
    int code = take_words(&given, count, words) ? check_operands_and_run(&given) : EXIT_USAGE;
    free(given.items);
    return code;
}
