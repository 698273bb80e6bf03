/* Options, as lines of name=value. What is shown of a value must be accepted again. */
#include <string.h>

#include "core/options.h"
#include "fuzz.h"
#include "phrase.h"

static void set_option(bf_options *options, char *line) {
    char *equals = strchr(line, '=');
    if (!equals) return;
    *equals = '\0';
    bf_error error = BF_ERROR_INIT;
    if (bf_options_set(options, line, bf_text_value(equals + 1), BF_FROM_CODE, &error) != BF_OK) {
        REQUIRE(phrase_visible(error.message).text[0] != '\0');
        return;
    }
    static bf_options copy;
    char number[BF_NUMBER_BYTES];
    const char *shown = bf_options_show(options, (size_t)bf_option_find(line), number);
    REQUIRE(bf_options_set(&copy, line, bf_text_value(shown), BF_FROM_CODE, NULL) == BF_OK);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    bf_options options;
    bf_options_init(&options);
    char *text = strndup((const char *)data, size);
    char *rest;
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        set_option(&options, line);
    free(text);
    REQUIRE(options.rules.min_slice >= 1 && options.rules.max_slice >= 1);
    REQUIRE(options.rules.multiple >= 1 && options.max_wait_seconds >= 0);
    return 0;
}
