/* --offer, which check and simulate share. */
#ifndef CLI_SIMULATE_OFFER_FLAG_H
#define CLI_SIMULATE_OFFER_FLAG_H

#include "arguments.h"
#include "savings.h"

#define OFFER_FLAG                                                                                 \
    { "--offer", "REMEDY", "name:cost:share, one of PyTorch's by name, or none; may repeat", true }

/* Without the flag, PyTorch's are offered. Gives the exit code. */
int read_offer_flag(const arguments *given, savings *model);

#endif
