/* The subcommands. main.c lists them. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

#include "arguments.h"

extern const command report_command;
extern const command replay_command;
extern const command check_command;
extern const command simulate_command;
extern const command options_command;

#endif
