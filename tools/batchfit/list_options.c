/* batchfit options */
#include <ctype.h>
#include <stdlib.h>

#include <batchfit/options.h>

#include "commands.h"
#include "document.h"

static phrase variable_of(const bf_option_info *option) {
    phrase name = phrase_of("BATCHFIT_%s", option->name);
    for (char *letter = name.text; *letter; letter++) *letter = (char)toupper(*letter);
    return name;
}

static void print_as_json(void) {
    json_t *options = json_array();
    const bf_option_info *option;
    for (size_t i = 0; (option = bf_option_at(i)); i++)
        json_array_append_new(options,
                              json_pack("{ss ss ss ss ss}", "name", option->name, "environment",
                                        variable_of(option).text, "accepts", option->accepts,
                                        "default", option->default_value, "help", option->help));
    json_t *policies = json_array();
    for (size_t i = 0; bf_policy_name_at(i); i++)
        json_array_append_new(policies, json_string(bf_policy_name_at(i)));
    write_json(stdout, json_pack("{si so so}", "version", JSON_OUTPUT_VERSION, "options", options,
                                 "policies", policies));
}

static void print_as_text(void) {
    const document page = {stdout, false};
    puts("Options. Later wins: default, policy file, code, environment.");
    const bf_option_info *option;
    for (size_t i = 0; (option = bf_option_at(i)); i++) {
        const char *usual = *option->default_value ? option->default_value : "unset";
        putchar('\n');
        document_entry(&page, phrase_of("%s (%s)", option->name, variable_of(option).text).text);
        document_detail(&page, option->help);
        document_detail(&page, phrase_of("Takes %s. Default: %s.", option->accepts, usual).text);
    }
    document_heading(&page, "Shipped policies");
    for (size_t i = 0; bf_policy_name_at(i); i++) document_entry(&page, bf_policy_name_at(i));
}

static void print_as_markdown(void) {
    puts("| option | accepts | default | meaning |\n|---|---|---|---|");
    const bf_option_info *option;
    for (size_t i = 0; (option = bf_option_at(i)); i++)
        printf("| `%s` | %s | %s | %s |\n", option->name, option->accepts, option->default_value,
               option->help);
}

static int list_options(const arguments *given) {
    bool as_json = arguments_flag(given, "--json", 0);
    bool as_markdown = arguments_flag(given, "--markdown", 0);
    if (as_json && as_markdown)
        return refuse_usage(given, phrase_of("choose --json or --markdown"));
    (as_json ? print_as_json : as_markdown ? print_as_markdown : print_as_text)();
    return EXIT_SUCCESS;
}

const command options_command = {
    .name = "options",
    .summary = "list the options and the shipped policies",
    .details = "Lists each option with its environment variable, and the shipped policies.",
    .flags = (const flag[]){{.name = "--json", .help = "print JSON, for scripts"},
                            {.name = "--markdown", .help = "print the manual's table"},
                            {0}},
    .run = list_options,
};
