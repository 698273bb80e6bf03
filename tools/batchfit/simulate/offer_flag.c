#include "offer_flag.h"

#include <stdlib.h>

#include "core/text.h"

int read_offer_flag(const arguments *given, savings *model) {
    *model = arguments_flag(given, "--offer", 0) ? (savings){0} : savings_of_pytorch();
    const char *text;
    for (int i = 0; (text = arguments_flag(given, "--offer", i)); i++) {
        bf_error error = BF_ERROR_INIT;
        if (!bf_text_matches(text, "none")) {
            if (savings_add(model, text, &error) != BF_OK)
                return refuse_usage(given, phrase_of("--offer: %s", error.message));
        } else if (arguments_flag(given, "--offer", 1)) {
            return refuse_usage(given, phrase_of("--offer none must stand alone"));
        }
    }
    return EXIT_SUCCESS;
}
