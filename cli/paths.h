/* Keeps a command from writing over a file that it reads, or that it also writes for another flag. */
#ifndef TG_CLI_PATHS_H
#define TG_CLI_PATHS_H

#include "cli/flags.h"

typedef struct cli_path {
    const char *flag;
    const char *path; /* NULL when the flag was not given */
} cli_path;

/* Fails if the two lead to one plain file, which need not exist yet. */
tg_status cli_check_apart(cli_path written, cli_path other);

#endif
