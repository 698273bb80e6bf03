/* The profile's parser. What it accepts must survive being written and read again. */
#include <string.h>

#include "fuzz.h"
#include "record/entries.h"

static bf_entry entry, again;

static void write_and_read_again(void) {
    static char first[1 << 18];
    static char second[1 << 18];
    bf_buffer texts[] = {{first, sizeof first, 0}, {second, sizeof second, 0}};
    bf_entries_begin(&texts[0]);
    bf_entries_write(&texts[0], &entry);
    bf_entries_end(&texts[0]);
    bf_entry_reader reader = {.at = first, .end = first + texts[0].length};
    REQUIRE(bf_entries_read(&reader, &again));
    bf_entries_begin(&texts[1]);
    bf_entries_write(&texts[1], &again);
    bf_entries_end(&texts[1]);
    REQUIRE(strcmp(first, second) == 0 && !bf_entries_read(&reader, &again) && !reader.problem);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    bf_entry_reader reader = {.at = (const char *)data, .end = (const char *)data + size};
    while (bf_entries_read(&reader, &entry)) write_and_read_again();
    return 0;
}
