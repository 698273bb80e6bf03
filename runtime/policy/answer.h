/* What a hook returns, and the words for an answer that is not followed. */
#ifndef BF_POLICY_ANSWER_H
#define BF_POLICY_ANSWER_H

#include "question.h"

typedef struct bf_answer {
    bf_move move;
    uint32_t objections; /* a bit for each that shows in the values themselves */
    char reason[BF_REASON_BYTES];
} bf_answer;

/* Reads the values from `first` to the top of the stack, into an answer that is all zero. Raises a
 * Lua error for nonsense, but not for on_commit's, whose values once counted for nothing. */
void bf_answer_read(lua_State *lua, int first, const bf_question *asked, bf_answer *answer);

/* A clause that follows the name of the hook. */
const char *bf_objection_text(bf_objection objection);

#endif
