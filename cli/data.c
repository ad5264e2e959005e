#include "cli/data.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SYNTHETIC "synthetic"

const cli_flag cli_table_flags[] = {
    {"--label-column", "NAME|N", CLI_TEXT, offsetof(cli_table, label_column),
     .help = "a table's column of labels: its name, its number from 1, first or last. The others are inputs"},
    {"--classes", "NAME,...", CLI_TEXT, offsetof(cli_table, classes),
     .help = "the order of a table's class names (default: that saved with the weights, or else sorted)"},
    {0},
};

/* NULL when a name is empty or not UTF-8, or memory runs out. */
static json_t *split_names(const char *text) {
    json_t *names = json_array();
    for (const char *at = text;; at++) {
        at += strspn(at, " ");
        size_t span = strcspn(at, ",");
        size_t length = span;
        while (length > 0 && at[length - 1] == ' ') length--;
        if (length == 0 || json_array_append_new(names, json_stringn(at, length)) != 0) break;
        at += span;
        if (!*at) return names;
    }
    json_decref(names);
    return NULL;
}

tg_status cli_keep_classes(const cli_table *table, tg_model *model) {
    if (!table->classes) return TG_OK;
    json_t *names = split_names(table->classes);
    if (!names)
        return cli_fail(TG_INVALID, "--classes takes names with commas between, not '%s'", table->classes);
    char *json = json_dumps(names, 0);
    tg_status status = json ? tg_model_set_metadata(model, TG_METADATA_CLASSES, json) : cli_fail_no_memory();
    free(json);
    json_decref(names);
    return status;
}

tg_status cli_keep_table_names(const tg_dataset *data, tg_model *model) {
    for (const char *const *key = (const char *[]){TG_METADATA_CLASSES, TG_METADATA_COLUMNS, NULL}; *key;
         key++) {
        const char *names = tg_dataset_metadata(data, *key);
        if (names) CLI_TRY(tg_model_set_metadata(model, *key, names));
    }
    return TG_OK;
}

tg_table_options cli_table_options(const cli_table *table, const tg_model *model) {
    tg_table_options options;
    tg_table_options_init(&options);
    options.label_column = table->label_column;
    options.classes = tg_model_metadata(model, TG_METADATA_CLASSES);
    options.columns = tg_model_metadata(model, TG_METADATA_COLUMNS);
    return options;
}

bool cli_data_is_synthetic(const cli_list *sources) {
    return sources->count == 1 && strcmp(sources->items[0], SYNTHETIC) == 0;
}

const char *cli_source_path(const char *source) {
    const char *mark = strchr(source, '=');
    return mark && mark[1] && access(source, F_OK) != 0 ? mark + 1 : source;
}

static tg_status add_source(tg_dataset *data, const char *source, tg_folder_half half,
                            const tg_table_options *table) {
    if (strcmp(source, SYNTHETIC) == 0)
        return cli_fail(TG_INVALID, "synthetic data cannot be mixed with other data; give it alone");
    struct stat about;
    if (stat(source, &about) == 0 && S_ISDIR(about.st_mode)) return tg_dataset_add_folder(data, source, half);
    const char *path = cli_source_path(source);
    if (path == source) return tg_dataset_add_file_or_table(data, NULL, source, table);

    char *name = strndup(source, (size_t)(path - 1 - source));
    if (!name) return cli_fail_no_memory();
    tg_status status = tg_dataset_add_file_or_table(data, name, path, table);
    free(name);
    return status;
}

tg_status cli_read_data(const cli_list *sources, tg_folder_half half, const tg_table_options *table,
                        tg_dataset **out_data) {
    *out_data = NULL;
    if (sources->count == 0 || cli_data_is_synthetic(sources)) return TG_OK;
    CLI_TRY(tg_dataset_create(out_data));
    for (int32_t i = 0; i < sources->count; i++)
        CLI_TRY(add_source(*out_data, sources->items[i], half, table));
    return TG_OK;
}

cli_list cli_folder_with_half(const cli_list *sources, tg_folder_half half) {
    for (int32_t i = 0; i < sources->count && !cli_data_is_synthetic(sources); i++)
        if (tg_folder_has_half(sources->items[i], half)) return (cli_list){&sources->items[i], 1};
    return (cli_list){0};
}
