/* A command's help, from its tables. The man page and the shell's completion are made of this text. */
#ifndef TG_CLI_HELP_H
#define TG_CLI_HELP_H

#include "cli/flags.h"

/* What the placeholders of several commands stand for. */
extern const cli_glossary cli_models;    /* MODEL */
extern const cli_glossary cli_losses;    /* LOSS */
extern const cli_glossary cli_schedules; /* SCHEDULE */

void cli_print_help(const cli_command *command, FILE *file);

#endif
