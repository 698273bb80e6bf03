/* What a subcommand accepts, and the reading of its command line. */
#ifndef CLI_ARGUMENTS_H
#define CLI_ARGUMENTS_H

#include "output.h"

typedef struct flag {
    const char *name;       /* with its dashes */
    const char *value_name; /* NULL if it takes no value */
    const char *help;
    bool repeats;
} flag;

typedef struct arguments arguments;

typedef struct command {
    const char *name;
    const char *summary;
    const char *details;      /* lines for its own --help */
    const char *operand_name; /* NULL if it takes none */
    bool needs_operand, operand_repeats;
    const flag *flags; /* up to one without a name */
    int (*run)(const arguments *given);
} command;

typedef struct argument {
    const flag *flag; /* NULL for an operand */
    const char *value;
} argument;

struct arguments {
    const command *command;
    argument *items;
    int count;
};

/* Reads the words after the subcommand's name, and runs it or prints its help.
 * Gives the exit code. */
int command_run(const command *chosen, int count, char **words);

/* Each counts from 0, and gives NULL past the last. A flag without a value gives its name. */
const char *arguments_flag(const arguments *given, const char *name, int index);
const char *arguments_operand(const arguments *given, int index);

/* Tries every operand, also after one has failed. Gives the exit code. */
int arguments_try_each(const arguments *given,
                       bool (*passes)(const char *operand, const void *context),
                       const void *context);

/* Complains, points to the help, and gives EXIT_USAGE. `given` may be NULL. */
int refuse_usage(const arguments *given, phrase problem);

#endif
