/* The actions that are the same for every job of a tuner: reading, reclaiming and waiting. */
#ifndef BF_LUA_SERVICES_H
#define BF_LUA_SERVICES_H

#include "call.h"

bf_reading bf_service_measure(bf_call *call);

void bf_service_reclaim(bf_call *call, bf_outcome *outcome);

bf_status bf_service_wait(bf_call *call, double seconds);

#endif
