/* Feeds a journal's outcomes and readings to the state machine, and compares its decisions with the
 * recorded ones. A Lua policy's answers are taken from the journal. */
#ifndef CLI_REPLAY_REPLAYER_H
#define CLI_REPLAY_REPLAYER_H

#include "journal/reader.h"

typedef struct replay_tally {
    int64_t same, different; /* decisions */
    int64_t steps_left_out;  /* for want of their options or knowledge, or for their length */
    int64_t first_different_line;
} replay_tally;

replay_tally replay_journal(journal_reader *reader);

#endif
