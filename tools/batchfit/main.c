/* The batchfit command. */
#include <stdlib.h>
#include <string.h>

#include "commands.h"
#include "core/text.h"
#include "system/system.h"

static const command *const commands[] = {&report_command, &replay_command, &check_command,
                                          &simulate_command, &options_command};

static void print_help(FILE *out) {
    fputs("Usage: batchfit COMMAND [arguments]\n\n"
          "Explains runs that batchfit has guarded, and tries out policies.\n\n",
          out);
    for (size_t i = 0; i < BF_COUNT(commands); i++)
        fprintf(out, "  %-12s%s\n", commands[i]->name, commands[i]->summary);
    fputs("\n  -h, --help  print this help, or after a command its own\n"
          "  --version   print the version\n\n"
          "Exit codes: 0 success; 1 bad input, a failed check or a failed write; 2 wrong usage.\n",
          out);
}

static int run_named(const char *name, int count, char **words) {
    bf_nearest nearest = {.word = name};
    for (size_t i = 0; i < BF_COUNT(commands); i++) {
        if (strcmp(name, commands[i]->name) == 0) return command_run(commands[i], count, words);
        bf_nearest_offer(&nearest, commands[i]->name);
    }
    bf_nearest_offer(&nearest, "--help");
    bf_nearest_offer(&nearest, "--version");
    return refuse_usage(NULL, phrase_of("unknown %s '%.64s'; did you mean '%s'?",
                                        name[0] == '-' ? "flag" : "command", name, nearest.best));
}

static int run(int count, char **words) {
    if (count > 0 && strcmp(words[0], "--") == 0) count--, words++;
    if (count <= 0) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    if (strcmp(words[0], "--version") == 0)
        printf("batchfit %s\n", bf_version());
    else if (strcmp(words[0], "--help") == 0 || strcmp(words[0], "-h") == 0)
        print_help(stdout);
    else
        return run_named(words[0], count - 1, words + 1);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    bf_system_prepare_output();
    int code = run(argc - 1, argv + 1);
    bool written = close_output(stdout, "standard output");
    return code == EXIT_SUCCESS && !written ? EXIT_FAILURE : code;
}
