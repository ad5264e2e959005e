#include "cli/rescue.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/ranks.h"
#include "tegula/checkpoint.h"

enum { LONGEST_STEM = 160 }; /* leaves room in a file's name for the rest, and for a temporary suffix */

/* FOLDER/STEM.step-N.safetensors, with a number after N if that is taken. */
static void choose_path(const char *folder, const char *stem, int64_t steps, char *out_path) {
    const char *slash = folder[0] && folder[strlen(folder) - 1] != '/' ? "/" : "";
    char serial[16] = "";
    struct stat about;
    for (int next = 2;; next++) {
        int length = snprintf(out_path, PATH_MAX, "%s%s%s.step-%" PRId64 "%s.safetensors", folder, slash,
                              stem, steps, serial);
        if (length >= PATH_MAX || lstat(out_path, &about) != 0) return;
        snprintf(serial, sizeof serial, "-%d", next);
    }
}

static tg_status write_checkpoint(tg_executor *trainer, const char *note, const char *path) {
    tg_checkpointer *writer = NULL;
    tg_status status = tg_checkpointer_create_shared(cli_ranks(), path, &writer);
    status = tg_ranks_agree(cli_ranks(), status, NULL);
    if (status == TG_OK) status = tg_checkpointer_write_and_wait(writer, trainer, note);
    tg_checkpointer_destroy(writer);
    return status;
}

tg_status cli_rescue(tg_executor *trainer, const char *note, const char *beside, bool takes_name,
                     cli_kept *out_kept) {
    const char *slash = strrchr(beside, '/');
    const char *name = slash ? slash + 1 : beside;
    char own_folder[PATH_MAX];
    snprintf(own_folder, sizeof own_folder, "%.*s", (int)(name - beside), beside);
    char stem[LONGEST_STEM] = "tegula";
    const char *dot = strrchr(name, '.');
    if (takes_name && dot && dot > name && dot - name < LONGEST_STEM)
        snprintf(stem, sizeof stem, "%.*s", (int)(dot - name), name);
    const char *temporary = getenv("TMPDIR");
    const char *const folders[] = {own_folder, "", temporary && temporary[0] ? temporary : P_tmpdir};

    tg_status status = TG_OK;
    for (size_t f = 0; f < sizeof folders / sizeof *folders; f++)
        for (int weights_only = 0; weights_only < 2; weights_only++) {
            cli_kept kept = {.is_checkpoint = !weights_only, .steps = tg_executor_steps(trainer)};
            choose_path(folders[f], stem, kept.steps, kept.path);
            status = weights_only ? tg_executor_save_model(trainer, kept.path)
                                  : write_checkpoint(trainer, note, kept.path);
            if (status == TG_OK) *out_kept = kept;
            /* TG_FAILED: the weights are not finite, and no other place would change that. */
            if (status == TG_OK || status == TG_FAILED || tg_ranks_are_broken(cli_ranks())) return status;
        }
    return status;
}
