/* batchfit replay */
#include <inttypes.h>

#include "commands.h"
#include "replayer.h"

static bool replay_file(const char *path, const void *unused) {
    journal_reader reader;
    journal_open(&reader, path);
    replay_tally tally = replay_journal(&reader);
    if (!journal_close(&reader)) {
        complain("%s", reader.error.text);
        return false;
    }
    printf("%s: %s of %s came out the same", phrase_visible(reader.name).text,
           phrase_count(tally.same).text,
           phrase_counted(tally.same + tally.different, "decision").text);
    if (tally.different > 0)
        printf("; the first that differs is on line %" PRId64, tally.first_different_line);
    if (tally.steps_left_out > 0)
        printf("; %s could not be followed", phrase_counted(tally.steps_left_out, "step").text);
    putchar('\n');
    phrase damage =
        journal_describe_damage(reader.name, reader.damaged_lines, reader.first_damaged_line);
    if (damage.text[0]) complain("%s", damage.text);
    return tally.different == 0;
}

static int run_replay(const arguments *given) {
    return arguments_try_each(given, replay_file, NULL);
}

const command replay_command = {
    .name = "replay",
    .summary = "make a journal's decisions again, and compare",
    .details = "Feeds the recorded outcomes and memory readings to this version's state machine.\n"
               "It fails if a plan, or the answer to a fault, comes out differently.",
    .operand_name = "JOURNAL",
    .needs_operand = true,
    .operand_repeats = true,
    .flags = (const flag[]){{0}},
    .run = run_replay,
};
