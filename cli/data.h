/* From the values of --data or --eval to a dataset. */
#ifndef TG_CLI_DATA_H
#define TG_CLI_DATA_H

#include "cli/flags.h"
#include "tegula/data.h"
#include "tegula/model.h"

#define CLI_DATA_HELP                                                                                        \
    "a .safetensors or .npz file, NAME=FILE for a .npy or IDX file, a CSV or TSV table, a folder in the "    \
    "MNIST layout, or random data; repeatable"

/* How tables are read. */
typedef struct cli_table {
    const char *label_column, *classes;
} cli_table;

extern const cli_flag cli_table_flags[]; /* --label-column --classes */

/* A model keeps the classes and columns of its training table, so that later tables mean the same. These two
 * give it those of --classes, and those of the data. */
tg_status cli_keep_classes(const cli_table *table, tg_model *model);
tg_status cli_keep_table_names(const tg_dataset *data, tg_model *model);
tg_table_options cli_table_options(const cli_table *table, const tg_model *model);

/* Whether the list asks for random data, which only an executor can make. */
bool cli_data_is_synthetic(const cli_list *sources);

/* Reads the sources, taking that half of any folder. An empty or synthetic list gives NULL. Destroy the
 * dataset whether or not reading succeeds. */
tg_status cli_read_data(const cli_list *sources, tg_folder_half half, const tg_table_options *table,
                        tg_dataset **out_data);

/* What follows NAME=. A path that exists is taken as it is, so that it may hold '='. */
const char *cli_source_path(const char *source);

/* The first source that is a folder with that half, as a list of one; or an empty list. */
cli_list cli_folder_with_half(const cli_list *sources, tg_folder_half half);

#endif
