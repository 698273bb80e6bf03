/* Options, as lines of name=value. What is shown of a value must be accepted again. A line
 * without = is taken for a value of --offer. */
#include <string.h>

#include "core/options.h"
#include "fuzz.h"
#include "phrase.h"
#include "simulate/savings.h"

static void offer(savings *remedies, const char *line) {
    int count = remedies->offers.names.count;
    bool is_added = savings_add(remedies, line, NULL) == BF_OK;
    REQUIRE(remedies->offers.names.count == count + is_added);
    double left = savings_memory_left(remedies, remedies->offers.levels, WORK_SLICES);
    REQUIRE(left > 0 && left <= 1 && savings_slowdown(remedies, remedies->offers.levels) >= 1);
}

static void allow_remedies(bf_offers *offers, const char *option) {
    bf_remedy_set before = offers->allowed;
    bf_error error = BF_ERROR_INIT;
    if (bf_offers_allow(offers, option, &error) != BF_OK)
        REQUIRE(error.message[0] != '\0' && offers->allowed.bits == before.bits);
}

static void set_option(bf_options *options, char *line) {
    char *equals = strchr(line, '=');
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
    savings remedies = savings_of_pytorch();
    char *rest;
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        if (strchr(line, '='))
            set_option(&options, line);
        else
            offer(&remedies, line);
        allow_remedies(&remedies.offers, options.remedies);
    }
    free(text);
    REQUIRE(options.rules.min_slice >= 1 && options.rules.max_slice >= 1);
    REQUIRE(options.rules.multiple >= 1 && options.max_wait_seconds >= 0);
    return 0;
}
