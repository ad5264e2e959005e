/* CSV and TSV tables: the inputs as one f32 array of rows, and the label column as another. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistr.h>

#include "base/size.h"
#include "io/datasets/cell.h"
#include "io/datasets/classes.h"
#include "io/datasets/data_file.h"
#include "io/datasets/decimal.h"
#include "io/datasets/rows.h"
#include "io/datasets/table_columns.h"

#define MAX_TABLE_BYTES (INT64_C(4) << 30)

enum { LABEL_SAMPLE_ROWS = 1000 };

typedef struct cell_place {
    int64_t row; /* 0: nowhere */
    int32_t column;
} cell_place;

typedef struct table {
    const tg_table_request *request;
    tg_contents *contents;
    tg_heap heap;
    tg_text text;
    tg_table_form form;
    tg_table_columns columns;
    json_t *known_columns, *known_classes, *ignored_columns;
    tg_classes classes;    /* none when the labels are numbers */
    json_t *spellings;     /* the class names, by their keys */
    int64_t lead_of_names; /* over numbers, among the first labels */

    tg_rows rows;
    const char **input_cells; /* of the current row */
    int64_t row_count;
    float *inputs, *labels;
    cell_place first_point, first_comma;
    bool marks_are_decimal; /* some point or comma cannot have set off thousands */
} table;

static tg_status explain_cell(tg_status status, const table *t, cell_place place) {
    const char *name = t->form.names[place.column];
    return tg_explain(status, "row %" PRId64 ", column %d%s%.60s%s", place.row, place.column + 1,
                      name[0] ? " (" : "", name, name[0] ? ")" : "");
}

static tg_status explain_here(tg_status status, const table *t, int32_t column) {
    return explain_cell(status, t, (cell_place){t->rows.number, column});
}

/* Calls `visit` at each row of data, up to `limit` of them, with row_count counting those before it. */
static tg_status visit_rows(table *t, int64_t limit, tg_status (*visit)(table *t)) {
    tg_rows_open(t->text.bytes, t->form.separator, &t->rows);
    tg_status status = TG_OK;
    for (t->row_count = 0; t->row_count < limit && status == TG_OK;) {
        status = tg_rows_next(&t->rows);
        if (status != TG_OK || t->rows.width == 0) break;
        if (t->rows.number < t->form.first_row) continue;
        status = visit(t);
        t->row_count++;
    }
    tg_rows_close(&t->rows);
    return status;
}

/* The remedy, if the row could be the header that was not found. */
static const char *header_remedy(const table *t) {
    return !t->form.header_row && t->rows.number == t->form.first_row
               ? ". If this row is the header, give --header yes"
               : "";
}

static tg_status refuse_text(const table *t, int32_t column, const char *cell) {
    if (!cell[0]) return tg_fail(TG_INVALID, "the cell is empty; fill it in, or remove the row");
    if (tg_cell_is_missing(cell))
        return tg_fail(TG_INVALID, "'%s' is not a number, but a missing value; fill it in, or remove the row",
                       cell);
    const char *remedy = "mend it, or leave the column out with --ignore-columns";
    if (tg_decimal_is_grouped(cell))
        remedy = "save the table with no thousands separators";
    else if (column == t->columns.label)
        remedy = "mend it, or if the labels are names, list them with --classes";
    else if (t->columns.label == TG_NO_COLUMN)
        remedy = "mend it, or if this column is the label, say so with --label-column; --ignore-columns "
                 "leaves it out";
    int shown = (int)tg_min((int64_t)strcspn(cell, "\n"), 60);
    return tg_fail(TG_INVALID, "'%.*s%s' is not a number; %s%s", shown, cell, cell[shown] ? "..." : "",
                   remedy, header_remedy(t));
}

static tg_status read_number(table *t, int32_t column, float *out_value) {
    const char *cell = tg_rows_cell(&t->rows, column);
    tg_decimal number;
    if (!tg_decimal_parse(cell, &number)) {
        bool truth = false;
        if (!tg_cell_read_truth(cell, &truth)) return explain_here(refuse_text(t, column, cell), t, column);
        number = (tg_decimal){.value = truth};
    }
    *out_value = (float)number.value;
    if (isinf(*out_value))
        return explain_here(tg_fail(TG_INVALID, "%.60s overflows f32; rescale the data", cell), t, column);
    if (!number.mark) return TG_OK;
    cell_place *first = number.mark == ',' ? &t->first_comma : &t->first_point;
    if (!first->row) *first = (cell_place){t->rows.number, column};
    t->marks_are_decimal |= !number.may_be_grouped;
    return TG_OK;
}

/* A mark that tells nothing new about the table, or 0. */
static char settled_mark(const table *t) {
    if (!t->marks_are_decimal) return 0;
    return t->first_point.row ? '.' : ',';
}

static tg_status read_inputs(table *t) {
    const int32_t count = t->columns.input_count;
    float *values = t->inputs + t->row_count * count;
    for (int32_t i = 0; i < count; i++) t->input_cells[i] = tg_rows_cell(&t->rows, t->columns.inputs[i]);
    for (int32_t i = 0; i < count; i++) {
        i += tg_decimal_parse_floats(t->input_cells + i, count - i, settled_mark(t), values + i);
        if (i < count) TG_TRY(read_number(t, t->columns.inputs[i], &values[i]));
    }
    return TG_OK;
}

static tg_status check_class_name(const table *t, const char *name) {
    if (!name[0]) return refuse_text(t, t->columns.label, name);
    if (!strchr(name, '\n')) return TG_OK;
    return tg_fail(TG_INVALID,
                   "the label runs over several lines; close its quote, or remove the line break");
}

static tg_status read_class(const table *t, float *out_value) {
    const char *name = tg_rows_cell(&t->rows, t->columns.label);
    TG_TRY(check_class_name(t, name));
    int32_t number = tg_classes_find(&t->classes, name);
    *out_value = (float)number;
    /* A dash is a blank in a spreadsheet, but a class beside a plus. */
    bool is_blank =
        strcmp(name, "-") == 0 && !t->known_classes && tg_classes_find(&t->classes, "+") == TG_NO_CLASS;
    if (number != TG_NO_CLASS && !is_blank) return TG_OK;
    if (is_blank || tg_cell_is_missing(name))
        return tg_fail(TG_INVALID,
                       "'%s' is a missing value; fill it in or remove the row, or if it is a class, list "
                       "them all with --classes",
                       name);
    return tg_fail(TG_INVALID,
                   "'%.60s' is not one of the classes %s; mend it, or list them all with --classes%s", name,
                   tg_classes_text(&t->classes).text, header_remedy(t));
}

/* As where files were joined. A sample may equal a header that is one name, or a few small numbers. */
static bool repeats_header(const table *t) {
    if (!t->form.header_row || t->form.width < 2) return false;
    bool is_telling = t->form.width >= 4;
    for (int32_t column = 0; column < t->form.width; column++) {
        const char *name = t->form.names[column];
        if (strcmp(tg_rows_cell(&t->rows, column), name) != 0) return false;
        is_telling = is_telling || strlen(name) > 1;
    }
    return is_telling;
}

static tg_status read_row(table *t) {
    if (repeats_header(t))
        return tg_fail(TG_INVALID, "row %" PRId64 " repeats the header; remove it", t->rows.number);
    if (t->row_count == 0 && t->form.header_row && t->rows.width == t->form.width + 1)
        return tg_fail(
            TG_INVALID,
            "row %" PRId64 ", column %d: the row has one cell more than the header; if the first is "
            "the row's name, as R writes it, start the header with a separator. Otherwise name the "
            "column, or quote any cell that holds the separator",
            t->rows.number, t->rows.width);
    if (t->rows.width > t->form.width)
        return tg_fail(TG_INVALID,
                       "row %" PRId64
                       ", column %d: the row has %d cells, and the %s has %d; quote any cell that "
                       "holds the separator",
                       t->rows.number, t->form.width + 1, t->rows.width,
                       t->form.header_row ? "header" : "table", t->form.width);
    TG_TRY(read_inputs(t));
    if (!t->labels) return TG_OK;
    if (!t->classes.names) return read_number(t, t->columns.label, &t->labels[t->row_count]);
    return explain_here(read_class(t, &t->labels[t->row_count]), t, t->columns.label);
}

/* Spreadsheets use semicolons because their numbers have decimal commas, and then a point sets off
 * thousands. */
static tg_status check_decimal_marks(const table *t) {
    if (t->first_point.row && !t->first_comma.row && !t->marks_are_decimal && t->form.separator == ';')
        return explain_cell(
            tg_fail(TG_INVALID, "the point in this number could be a decimal mark or set off thousands; save "
                                "the table with no thousands separators, and commas between its cells"),
            t, t->first_point);
    if (!t->first_comma.row) return TG_OK;
    tg_status status = TG_OK;
    if (t->first_point.row)
        status =
            tg_fail(TG_INVALID,
                    "this number has a comma, and that in row %" PRId64 ", column %d has a point; use one "
                    "decimal mark, and no thousands separators",
                    t->first_point.row, t->first_point.column + 1);
    else if (!t->marks_are_decimal && t->form.separator != ';')
        status =
            tg_fail(TG_INVALID, "the comma in this number could be a decimal mark or set off thousands; save "
                                "the table with decimal points, and no thousands separators");
    return explain_cell(status, t, t->first_comma);
}

/* A spreadsheet's last row often sums the others. Two columns of several terms rule out chance. */
static tg_status check_no_totals(const table *t) {
    int32_t width = t->columns.input_count;
    int64_t last = t->row_count - 1;
    int32_t telling = 0;
    for (int32_t c = 0; c < width; c++) {
        double sum = 0;
        double magnitude = 0;
        int64_t terms = 0;
        for (int64_t row = 0; row < last; row++) {
            double value = t->inputs[row * width + c];
            sum += value;
            magnitude += fabs(value);
            terms += value != 0;
        }
        if (fabs(t->inputs[last * width + c] - sum) > 2 * FLT_EPSILON * magnitude) return TG_OK;
        telling += terms >= 3 && fabs(sum) > magnitude / 2;
    }
    return telling < 2 ? TG_OK
                       : tg_fail(TG_INVALID, "its last row holds the totals of the others; remove it");
}

/* "Cat" or "cat." beside "cat" is more often a slip than a class. Single letters may well differ by case. */
static tg_status check_spelling(table *t, const char *name) {
    if (u8_mbsnlen((const uint8_t *)name, strlen(name)) == 1) return TG_OK;
    tg_table_key key = tg_table_key_of(name);
    size_t length = strlen(key.text);
    if (length > 0 && key.text[length - 1] == '.') key.text[length - 1] = '\0';
    const char *other = json_string_value(json_object_get(t->spellings, key.text));
    if (other)
        return tg_fail(TG_INVALID,
                       "'%.60s' is nearly the class '%.60s'; spell them alike, or if they differ, list the "
                       "classes with --classes",
                       name, other);
    if (!t->spellings) t->spellings = json_object();
    return json_object_set_new_nocheck(t->spellings, key.text, json_string(name)) == 0 ? TG_OK
                                                                                       : tg_fail_no_memory();
}

static tg_status collect_class(table *t) {
    const char *name = tg_rows_cell(&t->rows, t->columns.label);
    if (!name[0] || tg_classes_find(&t->classes, name) != TG_NO_CLASS || tg_cell_is_missing(name))
        return TG_OK;
    TG_TRY(explain_here(check_spelling(t, name), t, t->columns.label));
    return tg_classes_add(&t->classes, name);
}

static tg_status vote_on_label(table *t) {
    const char *cell = tg_rows_cell(&t->rows, t->columns.label);
    tg_decimal number;
    if (cell[0] && !tg_cell_is_missing(cell)) t->lead_of_names += tg_decimal_parse(cell, &number) ? -1 : 1;
    return TG_OK;
}

/* Labels are names when most are, so that a stray word among numbers is an error and not a class. */
static tg_status find_classes(table *t) {
    for (size_t i = 0; i < json_array_size(t->known_classes); i++) {
        const char *name = json_string_value(json_array_get(t->known_classes, i));
        if (tg_classes_find(&t->classes, name) != TG_NO_CLASS)
            return tg_fail(TG_INVALID, "the class '%s' is listed twice; list each once", name);
        TG_TRY(tg_classes_add(&t->classes, name));
    }
    if (t->known_classes) return TG_OK;
    TG_TRY(visit_rows(t, LABEL_SAMPLE_ROWS, vote_on_label));
    if (t->lead_of_names <= 0) return TG_OK;
    TG_TRY(visit_rows(t, INT64_MAX, collect_class));
    return tg_classes_sort(&t->classes);
}

static tg_status parse_names(const char *json, const char *what, json_t **out_names) {
    if (!json) return TG_OK;
    *out_names = json_loads(json, 0, NULL);
    size_t count = json_array_size(*out_names);
    size_t strings = 0;
    while (strings < count && json_is_string(json_array_get(*out_names, strings))) strings++;
    if (count > 0 && strings == count) return TG_OK;
    return tg_fail(TG_INVALID, "the %s must be a JSON list of names, not %.60s", what, json);
}

static bool is_for_labels(const table *t) {
    const char *name = t->request->name;
    return name && (strcmp(name, "y") == 0 || strcmp(name, "label") == 0);
}

/* The training table's columns describe the only input, and not a table for one input of several. */
static bool is_for_only_input(const table *t) {
    return !t->request->name || strcmp(t->request->name, "x") == 0;
}

static tg_status find_form(table *t) {
    const tg_table_options *options = &t->request->options;
    if ((unsigned)options->header > TG_HEADER_ABSENT)
        return tg_fail(TG_INVALID, "%d is not a tg_table_header", (int)options->header);
    if (is_for_only_input(t)) TG_TRY(parse_names(options->columns, "known columns", &t->known_columns));
    TG_TRY(parse_names(options->classes, "known classes", &t->known_classes));
    TG_TRY(parse_names(options->ignored_columns, "ignored columns", &t->ignored_columns));
    tg_table_hints hints = {options->header,  options->label_column, t->known_columns,
                            t->known_classes, is_for_labels(t),      is_for_labels(t) ? t->request->rows : 0};
    TG_TRY(tg_table_find_form(t->text.bytes, &hints, &t->heap, &t->form));
    if (t->form.has_numbers || is_for_labels(t)) return TG_OK;
    return tg_fail(TG_INVALID, "it is text without rows of numbers; " TG_FORMATS_REMEDY);
}

static tg_status choose_columns(table *t) {
    const tg_table_options *options = &t->request->options;
    tg_table_columns *columns = &t->columns;
    columns->label = is_for_labels(t) && t->form.width == 1 ? 0 : TG_NO_COLUMN;
    bool may_lack = options->inputs_only || (t->request->name && !is_for_labels(t));
    if (options->label_column && columns->label == TG_NO_COLUMN)
        TG_TRY(tg_table_find_label(&t->form, options->label_column, may_lack, &columns->label));
    if (is_for_labels(t) && columns->label != TG_NO_COLUMN) return TG_OK;
    TG_TRY(tg_table_list_inputs(&t->form, t->ignored_columns, t->known_columns || t->request->name,
                                t->contents->origin, &t->heap, columns));
    if (is_for_labels(t) && columns->input_count == 1) {
        *columns = (tg_table_columns){.label = columns->inputs[0]};
        return TG_OK;
    }
    TG_TRY(tg_table_follow_names(&t->form, t->known_columns, t->contents->origin, &t->heap, columns));
    return columns->input_count ? TG_OK : tg_fail(TG_INVALID, "it has no columns for the model's input");
}

/* Every value takes a character and a separator, and every row a line. */
static tg_status allocate_arrays(table *t, bool with_labels) {
    int64_t most_rows =
        tg_min(tg_text_count_lines(&t->text), t->text.length / tg_max(t->columns.input_count, 1) + 1);
    if (!(t->input_cells = TG_HEAP_NEW(&t->heap, const char *, t->columns.input_count))) return TG_NO_MEMORY;
    int64_t column_bytes = most_rows * (int64_t)sizeof(float);
    TG_TRY(tg_contents_allocate(t->contents, column_bytes * t->columns.input_count, (void **)&t->inputs));
    return with_labels ? tg_contents_allocate(t->contents, column_bytes, (void **)&t->labels) : TG_OK;
}

/* Takes over `names`. */
static tg_status record_names(table *t, const char *key, json_t *names) {
    char *json = names ? json_dumps(names, 0) : NULL;
    tg_status status = json ? tg_contents_add_metadata(t->contents, key, json) : tg_fail_no_memory();
    free(json);
    json_decref(names);
    return status;
}

static tg_status add_arrays(table *t) {
    const char *name = t->request->name;
    tg_array inputs = {name ? name : "x", TG_F32, {2, {t->row_count, t->columns.input_count}}, t->inputs};
    tg_array labels = {is_for_labels(t) ? name : "label", TG_F32, {1, {t->row_count}}, t->labels};
    if (t->columns.input_count) TG_TRY(tg_contents_add(t->contents, &inputs));
    if (t->labels) TG_TRY(tg_contents_add(t->contents, &labels));
    if (t->classes.names) TG_TRY(record_names(t, TG_METADATA_CLASSES, json_incref(t->classes.names)));
    if (!is_for_only_input(t) || !t->form.header_row) return TG_OK;
    return record_names(t, TG_METADATA_COLUMNS, tg_table_input_names(&t->form, &t->columns));
}

/* Says what was guessed, since a wrong guess would otherwise pass unseen. */
static void describe(const table *t) {
    char start[64] = "no header";
    char label[sizeof(tg_message) + 64] = "";
    if (t->form.header_row)
        snprintf(start, sizeof start, "its header in row %" PRId64, t->form.header_row);
    else if (t->form.title_rows)
        snprintf(start, sizeof start, "no header, and a title above row %" PRId64, t->form.first_row);
    if (t->labels)
        snprintf(label, sizeof label, "; the label is column %d%s%s", t->columns.label + 1,
                 t->classes.names ? ", with the classes " : "", tg_classes_text(&t->classes).text);
    tg_log(TG_LOG_NOTICE, "%s has %" PRId64 " rows of %d inputs, with %s%s", t->contents->origin,
           t->row_count, t->columns.input_count, start, label);
}

static tg_status read_table(table *t, tg_source *source) {
    TG_TRY(tg_source_take_text(source, MAX_TABLE_BYTES, &t->text));
    TG_TRY(find_form(t));
    TG_TRY(choose_columns(t));
    bool with_labels =
        t->columns.label != TG_NO_COLUMN && (!t->request->options.inputs_only || is_for_labels(t));
    if (with_labels) TG_TRY(find_classes(t));
    TG_TRY(allocate_arrays(t, with_labels));
    TG_TRY(visit_rows(t, INT64_MAX, read_row));
    if (t->row_count == 0) return tg_fail(TG_INVALID, "it has a header, and no rows below it");
    TG_TRY(check_decimal_marks(t));
    TG_TRY(check_no_totals(t));
    if (!t->contents->is_quiet) describe(t);
    return add_arrays(t);
}

tg_status tg_table_read(tg_source *source, const tg_table_request *request, tg_contents *contents) {
    table t = {.request = request, .contents = contents};
    contents->is_table = true;
    tg_status status = read_table(&t, source);
    tg_classes_release(&t.classes);
    json_decref(t.spellings);
    json_decref(t.known_classes);
    json_decref(t.known_columns);
    json_decref(t.ignored_columns);
    tg_free(t.text.bytes);
    tg_heap_release(&t.heap);
    return status;
}
