/* Named arrays: reading them from files, and writing them. */
#ifndef TEGULA_DATA_H
#define TEGULA_DATA_H

#include "tegula/types.h"

TG_BEGIN_DECLS

/* A set of arrays with distinct names. Any number of threads may read it while none adds to it. A call that
 * fails leaves it as it was. */
typedef struct tg_dataset tg_dataset;

TG_API tg_status tg_dataset_create(tg_dataset **out_dataset);
TG_API void tg_dataset_destroy(tg_dataset *dataset);

/* Adds the arrays of a safetensors, .npz, .npy or IDX file; all but .npz may be gzipped. The format is told
 * from the contents. The last two hold one array, which needs `name`. For the others `name` may be NULL;
 * otherwise it renames the file's only array, or picks one of several. The file is mapped where its layout
 * allows; see tg_dataset_check_files. An array of a type that Tegula lacks is left out, with a notice. */
TG_API tg_status tg_dataset_add_file(tg_dataset *dataset, const char *name, const char *path);

/* Adds only the file's array called `stored_name`, as `name`. */
TG_API tg_status tg_dataset_add_from_file(tg_dataset *dataset, const char *name, const char *path,
                                          const char *stored_name);

/* TG_IO_ERROR, naming the file, if a mapped one has been written to or cut since it was added; replacing it
 * by a rename changes nothing. Training makes this check itself before it uses a row. Reading past the end of
 * a file that was cut raises SIGBUS, whose handler is the program's. */
TG_API tg_status tg_dataset_check_files(const tg_dataset *dataset);

/* What a table records of itself, each as a JSON list of names: its classes in the order of their numbers,
 * when its labels are names; and its input columns, when it has a header. */
#define TG_METADATA_CLASSES "tegula.classes"
#define TG_METADATA_COLUMNS "tegula.columns"

/* Whether a first row that could be a sample is a header. TG_HEADER_AUTO fails where the table leaves a
 * doubt. */
typedef enum tg_table_header { TG_HEADER_AUTO, TG_HEADER_PRESENT, TG_HEADER_ABSENT } tg_table_header;

typedef struct tg_table_options {
    size_t size;
    /* A name, a number from 1 (or from -1, at the end), "first" or "last". NULL: the table has no label. */
    const char *label_column;
    bool inputs_only; /* the label column is left unread, and one given by name may be absent */
    /* NULL, or the training table's metadata, so that this one's classes and columns mean the same. */
    const char *classes, *columns;
    const char *ignored_columns; /* NULL, or a JSON list of texts, each as `label_column` is */
    tg_table_header header;
} tg_table_options;

#define tg_table_options_init(options) tg_table_options_init_sized(options, sizeof(tg_table_options))
TG_API void tg_table_options_init_sized(tg_table_options *options, size_t size);

/* As tg_dataset_add_file, and also takes a CSV or TSV table; see docs/data.md. Its inputs become an f32 array
 * called `name`, or "x", and its label column one called "label". The names "y" and "label" take only that.
 */
TG_API tg_status tg_dataset_add_file_or_table(tg_dataset *dataset, const char *name, const char *path,
                                              const tg_table_options *options);

/* Whether any file so far was a table, and so had a use for its options. */
TG_API bool tg_dataset_has_table(const tg_dataset *dataset);

typedef enum tg_folder_half { TG_FOLDER_TRAINING, TG_FOLDER_EVALUATION } tg_folder_half;

/* Adds half of a folder in the MNIST layout, as `x` and `y`. Image bytes stay bytes here, and are scaled to
 * 0..1 on their way to an input that takes reals. */
TG_API tg_status tg_dataset_add_folder(tg_dataset *dataset, const char *path, tg_folder_half half);
TG_API bool tg_folder_has_half(const char *path, tg_folder_half half);

/* Whether a path is a pattern with *, ? or [, or a folder that is not in the MNIST layout. */
TG_API bool tg_path_names_shards(const char *path);
/* Adds the files of a folder or a pattern, in sorted order, as one data set: each array's rows go on from
 * file to file. Each is read as by tg_dataset_add_file_or_table, or with `stored_name` as by
 * tg_dataset_add_from_file, and none is kept open. `name`, `stored_name` and `options` may be NULL. */
TG_API tg_status tg_dataset_add_shards(tg_dataset *dataset, const char *name, const char *path,
                                       const char *stored_name, const tg_table_options *options);
/* An array of several shards has NULL for its data. This gives the rows of one, or false past the last. Any
 * other array is its own only shard. */
TG_API bool tg_dataset_shard(const tg_dataset *dataset, const char *name, int32_t index, tg_array *out_array);
/* Whether a file is among those that a folder or a pattern names. */
TG_API bool tg_shards_have_file(const char *path, const char *file);

/* TG_TOKENS_AUTO takes a raw file as u16, unless it plainly is not. */
typedef enum tg_token_type { TG_TOKENS_AUTO, TG_TOKENS_U16, TG_TOKENS_U32 } tg_token_type;
/* Cuts flat files of token ids, raw or .npy, into windows `x` of `context` tokens, with the token after each
 * in `y`. A path may be a folder or a pattern. No window spans two files. */
TG_API tg_status tg_dataset_add_tokens(tg_dataset *dataset, const char *const *paths, int32_t path_count,
                                       tg_token_type type, int64_t context);

/* What bytes become on their way to a model's only input, if that takes reals: one of the values below. A
 * folder records the first. The last is for weights that were trained on small reals, and so do not say. */
#define TG_METADATA_BYTE_RANGE "tegula.byte_range"
#define TG_BYTES_SCALED "0..1"
#define TG_BYTES_UNSCALED "0..255"
#define TG_BYTES_UNKNOWN "unknown"
/* Sets that for the arrays so far. An input that is plainly on the other scale is then refused. */
TG_API tg_status tg_dataset_set_byte_range(tg_dataset *dataset, const char *range);
/* What weights should remember of training on this input as it is, by its first elements: TG_BYTES_UNSCALED,
 * TG_BYTES_UNKNOWN or NULL. */
TG_API const char *tg_array_byte_range(const tg_array *array);

/* Copies the name and shape. The elements stay the caller's, and must outlive the dataset. */
TG_API tg_status tg_dataset_add_array(tg_dataset *dataset, const tg_array *array);

/* Arrays keep the order in which they were added, and last as long as the dataset. Their elements are
 * read-only and, in a mapped file, may be unaligned. Both look-ups give NULL when there is no such array. */
TG_API int32_t tg_dataset_count(const tg_dataset *dataset);
TG_API const tg_array *tg_dataset_array(const tg_dataset *dataset, int32_t index);
TG_API const tg_array *tg_dataset_find(const tg_dataset *dataset, const char *name);

/* A value from the metadata of the files and folders that were added, or NULL. */
TG_API const char *tg_dataset_metadata(const tg_dataset *dataset, const char *key);

typedef struct tg_metadata {
    const char *key, *value;
} tg_metadata;

/* Writes a .safetensors or .npz file, by the extension of `path`. On failure an existing file is untouched.
 * An .npz file holds bf16 as f32. */
TG_API tg_status tg_arrays_save(const char *path, const tg_array *arrays, int32_t array_count,
                                const tg_metadata *metadata, int32_t metadata_count);

/* Fails now if tg_arrays_save would refuse `path`, so that no work is lost to a mistyped one. */
TG_API tg_status tg_arrays_check_path(const char *path);
/* Makes a folder, and any of its parents that are missing. TG_INVALID, with the reason, when it cannot. */
TG_API tg_status tg_folder_make(const char *path);

TG_END_DECLS
#endif
