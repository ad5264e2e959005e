/* The file formats that hold arrays. Each is told by its first bytes, and has a file of its own.
 * A reader adds to `contents`, and its messages leave it to the caller to name the file. */
#ifndef TG_IO_TENSORS_ARRAYS_H
#define TG_IO_TENSORS_ARRAYS_H

#include <stdio.h>

#include "io/tensors/source.h"

/* TG_INVALID unless the array has a name, a type, a shape within the limits and elements. */
tg_status tg_array_check(const tg_array *array);

typedef struct tg_array_list {
    const tg_array *arrays;
    int32_t array_count;
    const tg_metadata *metadata;
    int32_t metadata_count;
} tg_array_list;

/* Gives `parent` the metadata as an object under `key`, if there is any. */
tg_status tg_array_list_describe_metadata(const tg_array_list *list, const char *key, json_t *parent);

bool tg_safetensors_matches(const tg_source *source);
tg_status tg_safetensors_read(tg_source *source, tg_contents *contents);
/* A tg_file_writer, as tg_npz_write is too: `list` is a tg_array_list. */
tg_status tg_safetensors_write(FILE *file, void *list);
/* The same bytes, to be released with tg_free. */
tg_status tg_safetensors_to_bytes(const tg_array_list *list, tg_array *out_bytes);
/* Its two parts, for a writer that has one array's elements at a time: all that comes before the elements,
 * from tg_alloc; and a call for each array in the order of the file. Neither reads the arrays' data. */
tg_status tg_safetensors_make_header(const tg_array_list *list, char **out_bytes, int64_t *out_size);
tg_status tg_safetensors_visit(const tg_array_list *list, tg_status (*visit)(void *context, int32_t index),
                               void *context);

bool tg_npy_matches(const tg_source *source);
tg_status tg_npy_read(tg_source *source, tg_contents *contents);

/* The same in two halves, the header and the elements. */
typedef struct tg_npy_layout {
    tg_array array;
    bool big_endian, column_major;
    bool lacks_type; /* reading failed only because the elements are not plain numbers */
} tg_npy_layout;
tg_status tg_npy_read_layout(tg_source *source, tg_npy_layout *out_layout);
tg_status tg_npy_read_elements(tg_source *source, tg_npy_layout layout, tg_contents *contents);

/* What comes before the elements in a .npy file. The type must not be bf16, which NumPy lacks. */
typedef struct tg_npy_header {
    char bytes[320];
    size_t size;
} tg_npy_header;
tg_npy_header tg_npy_make_header(const tg_array *array);

bool tg_npz_matches(const tg_source *source);
tg_status tg_npz_read(tg_source *source, tg_contents *contents);
tg_status tg_npz_write(FILE *file, void *list);

#define TG_FORMATS_REMEDY "save a table as CSV, or in Python save arrays with numpy.savez(path, x=x, y=y)"

#define TG_PICKLE_REMEDY                                                                                     \
    "Pickles can run code and are not read. In Python, save plain numeric arrays with "                      \
    "numpy.savez(path, x=x, y=y), or tensors with safetensors.torch.save_file(tensors, path)"

#endif
