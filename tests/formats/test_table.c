/* Tables as people save them give the same bits, or a message with the place. */
#include <math.h>

#include "base/alloc.h"
#include "base/random.h"
#include "base/size.h"
#include "io/datasets/decimal.h"
#include "io/datasets/rows.h"
#include "tegula/data.h"
#include "tests/formats/samples.h"

static tg_dataset *data;

static tg_status add_file(const char *name, const char *path, tg_table_options options) {
    options.size = sizeof options;
    tg_dataset_destroy(data);
    data = NULL;
    TG_TRY(tg_dataset_create(&data));
    return tg_dataset_add_file_or_table(data, name, path, &options);
}

static tg_status add_with(const char *text, tg_table_options options) {
    return add_file(NULL, put("t.csv", raw(text, strlen(text))), options);
}

static tg_status add(const char *text, const char *label_column) {
    return add_with(text, (tg_table_options){.label_column = label_column});
}

static void assert_array(const char *name, int64_t rows, const float *values, size_t bytes) {
    const tg_array *array = tg_dataset_find(data, name);
    assert_non_null(array);
    assert_int_equal(array->shape.size[0], rows);
    assert_int_equal(tg_shape_count(&array->shape) * sizeof(float), bytes);
    assert_memory_equal(array->data, values, bytes);
}

#define ASSERT_ARRAY(name, rows, ...)                                                                        \
    assert_array(name, rows, (float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}))

static const char clean[] = "a,b,kind\n1.5,-2,dog\n0.1,3e2,cat\n7,0.25,dog\n";

static void assert_clean(void) {
    ASSERT_ARRAY("x", 3, 1.5F, -2, 0.1F, 300, 7, 0.25F);
    ASSERT_ARRAY("label", 3, 1, 0, 1);
    assert_string_equal(tg_dataset_metadata(data, TG_METADATA_CLASSES), "[\"cat\", \"dog\"]");
}

TEST(every_spelling_gives_the_same_arrays) {
    static const char *const cases[][2] = {
        {clean, "kind"},
        {clean, "3"},
        {clean, "last"},
        {"a;b;kind\r\n1,5;-2;dog\r\n0,1;3E+02;cat\r\n7;0,25;dog", "kind"},
        {"a\tb\tkind\r1,5\t-2\tdog\r,1\t300\tcat\r+7\t0,25\tdog\r", "kind"},
        {"\"a\",\"b\",\"kind\"\n\"1,5\",\"-2\",\" dog \"\n\"0,1\",300,\"cat\"\n7,\"0,25\",dog\n", "kind"},
        {"\xEF\xBB\xBF"
         " A , B , Pet Kind \n 1.5 , \xE2\x88\x92"
         "2 , dog\n.1,300.,cat\xC2\xA0\n7,0.25,dog\n",
         "pet_kind"},
        {"Pets, 2024\n\n,,\na,b,kind\n\n1.5,-2,dog\n,,\n0.1,300,cat\n7,0.25,dog\n\n\n", "kind"},
        {"Pets;;\nExported;2024;\n;;\na;b;kind;\n1,5;-2;dog;\n0,1;300;cat;\n7;0,25;dog;\n", "-1"},
        {"sep=;\n\"a\nin cm\";b;kind\n1.5;-2;dog\n0.1;300;cat\n7;0.25;dog\n", "KIND"},
        {"dog,1.5,-2\ncat,0.1,300\ndog,7,0.25\n", "1"},
        {"A title\ndog,1.5,-2\ncat,0.1,300\ndog,7,0.25\n", "first"},
        {"a,kind,b\n1.5,dog,-2\n0.1,cat,300\n7,dog,0.25\n", "kind"},
        {",0,1,kind\n0,1.5,-2,dog\n1,0.1,300,cat\n2,7,0.25,dog\n", "kind"},
        {"0,1,kind\n1.5,-2,dog\n0.1,300,cat\n7,0.25,dog\n", "kind"},
        {"# a,b,kind\n1.500000000000000000e+00,-2,dog\n1.000000014901161194e-01,300,cat\n7,0.25,dog\n",
         "kind"},
        {"a b kind\n1.5 -2 dog\n0.1 300 cat\n7 0.25 dog\n", "kind"},
        {"# a b kind\n1.5 -2 dog\n0.1 300 cat\n7 0.25 dog\n", "kind"},
        {" a b kind\n0 1.5 -2 dog\n1 0.1 300 cat\n2 7 0.25 dog\n", "kind"},
        {"    a     b kind\n  1.5    -2  dog\n  0.1   300  cat\n    7  0.25  dog\n", "kind"},
        {"1.5  -2.0  dog\n0.1  300.  cat\n7.0  0.25  dog\n", "last"},
        {",0,1,2\n0,1.5,-2,dog\n1,0.1,300,cat\n2,7,0.25,dog\n", "last"},
    };
    for (int i = 0; i < TG_COUNT_OF(cases); i++) {
        assert_ok(add(cases[i][0], cases[i][1]));
        assert_clean();
    }
    sample wide = raw(BYTES("\xFF\xFE"));
    for (const char *at = clean; *at; at++) append(&wide, (char[]){*at == ',' ? '\t' : *at, 0}, 2);
    assert_ok(add_file(NULL, put("wide.txt", wide), (tg_table_options){.label_column = "kind"}));
    assert_clean();
    assert_ok(add_file(NULL, put_gzipped("t.csv.gz", raw(BYTES(clean))),
                       (tg_table_options){.label_column = "kind"}));
    assert_clean();
}

TEST(a_first_row_of_numbers_is_data) {
    assert_ok(add("1,2,0\n3,4,1.0\n", "3"));
    ASSERT_ARRAY("x", 2, 1, 2, 3, 4);
    ASSERT_ARRAY("label", 2, 0, 1);
    assert_null(tg_dataset_metadata(data, TG_METADATA_CLASSES));
    assert_null(tg_dataset_metadata(data, TG_METADATA_COLUMNS));
    assert_ok(add("0,1,2\n3,4,1\n", "last"));
    ASSERT_ARRAY("label", 2, 2, 1);
    assert_ok(add("0,1,2,3\n7,8,9,0.5\n", "last")); /* but this is the header that pandas gives an array */
    ASSERT_ARRAY("label", 1, 0.5F);
    assert_ok(add("1,5;2,5\n", NULL));
    ASSERT_ARRAY("x", 1, 1.5F, 2.5F);
    assert_ok(add("1.500;0.250\n", NULL));
    ASSERT_ARRAY("x", 1, 1.5F, 0.25F);
}

TEST(bad_tables_are_refused_with_their_row_and_column) {
    static const char *const cases[][3] = {
        {"a,b,y\n1,2,0\n\n3,,1\n", "y", "t.csv: row 4, column 2 (b): the cell is empty"},
        {"a,b,y\n1,2,0\n3,4\n", "y", "row 3, column 3 (y): the cell is empty"},
        {"a,b,y\n1,2,p\n3,4,\n5,6,q\n", "y", "row 3, column 3 (y): the cell is empty"},
        {"a,b,y\n1,2,0\n3,nan,1\n", "y", "row 3, column 2 (b): 'nan' is not a number"},
        {"a,b,y\n1,2,0\n3,4,NA\n5,6,1\n", "y", "row 3, column 3 (y): 'NA' is not a number"},
        {"a,b,y\n?,?,?\n3,4,1\n5,6,1\n", "3", "row 2, column 1 (a): '?' is not"},
        {"1,x,0\n3,4,1\n5,6,1\n", "3", "row 1, column 2: 'x' is not"},
        {"1,2,\n3,4,1\n5,6,1\n", "3", "row 1, column 3: the cell is empty"},
        {"a,b,y\n1,2,0\n3,4,5,1\n", "y", "row 3, column 4: the row has 4 cells"},
        {"a,y\n1,5,0\n2,6,1\n", "y", "row 2, column 3: the row has one cell more than the header"},
        {"a b y\n1 2 0\n3  1\n5 6 1\n", "y", "row 3, column 2 (b): the cell is empty"},
        {"a,y\n1,cat\n2,Cat.\n", "y", "row 3, column 2 (y): 'Cat.' is nearly the class 'cat'"},
        {"a,b,y\n1,1e39,0\n", "y", "row 2, column 2 (b): 1e39 overflows"},
        {"a,b,y\n1,2,p\n3,4,\"q\n5,6,p\n", "y", "row 3, column 3 (y): the label runs over several lines"},
        {"a;b;y\n1.5;2;0\n1,234;2;0\n", "y",
         "row 3, column 1 (a): this number has a comma, and that in row 2"},
        {"a,b,y\n\"1,234\",2,0\n5,6,1\n", "y", "row 2, column 1 (a): the comma in this number could be"},
        {"a;b;y\n2;950;0\n5;3.530;1\n", "y", "row 3, column 2 (b): the point in this number could be"},
        {"a;b;y\n1;2;0\n3;-1.234,5;1\n", "y", "'-1.234,5' is not a number; save the table with no thousands"},
        {"a,b,y\n1,2,0\n3,1 234 567,1\n", "y", "'1 234 567' is not a number; save the table with no thous"},
        {"a,b,y\n1,2,0\n3,1.12.2024,1\n", "y", "'1.12.2024' is not a number; mend it"},
        {clean, NULL,
         "row 2, column 3 (kind): 'dog' is not a number; mend it, or if this column is the label"},
        {clean, "species", "no column 'species' for the label; its columns are a, b, kind"},
        {clean, "0", "count from 1 to 3"},
        {clean, "4", "count from 1 to 3"},
        {"1,2,0\n", "y", "no header"},
        {"y,y,a\n1,2,0\n", "y", "2 columns are called 'y'"},
        {"y\n1\n", "y", "no columns for the model's input"},
        {"a,b,y\n", "y", "without rows of numbers"},
        {"\n,\n", "y", "t.csv"},
    };
    for (int i = 0; i < TG_COUNT_OF(cases); i++) {
        assert_fails(add(cases[i][0], cases[i][1]), TG_INVALID, cases[i][2]);
        assert_int_equal(tg_dataset_count(data), 0);
    }
}

TEST(a_later_table_follows_the_first) {
    assert_ok(add(clean, "kind"));
    assert_string_equal(tg_dataset_metadata(data, TG_METADATA_COLUMNS), "[\"a\", \"b\"]");
    tg_table_options later = {
        .label_column = "kind", .classes = "[\"cat\", \"dog\"]", .columns = "[\"a\", \"b\"]"};
    assert_ok(add_with("Kind,note,B,A\ndog,old,2,1\ndog,,4,3\n", later));
    ASSERT_ARRAY("x", 2, 1, 2, 3, 4);
    ASSERT_ARRAY("label", 2, 1, 1);
    assert_fails(add_with("p,q,kind\n1,2,cat\n", later), TG_INVALID, "needs one column 'a'");
    assert_fails(add_with("a,b,kind\n1,2,Cat\n", later), TG_INVALID,
                 "row 2, column 3 (kind): 'Cat' is not one of the classes cat, dog");
    assert_fails(add_with("b,c,kind\n1,2,cat\n", later), TG_INVALID, "needs one column 'a'");

    later.inputs_only = true;
    assert_ok(add_with("a,b,kind\n1,2,\n", later));
    assert_int_equal(tg_dataset_count(data), 1);
    assert_ok(add_with("b,a\n2,1\n", later));
    ASSERT_ARRAY("x", 1, 1, 2);
    assert_fails(add_with(clean, (tg_table_options){.label_column = "kind", .classes = "cat,dog"}),
                 TG_INVALID, "JSON list");
}

TEST(case_is_set_aside_in_every_script) {
    assert_ok(add("a,\u0412\u0438\u0434\n1,\u0394\n2,\u03B4\n", "\u0432\u0418\u0414"));
    ASSERT_ARRAY("label", 2, 0, 1);
    assert_fails(add("a,y\n1,\u0161um\n2,\u0160um\n", "y"), TG_INVALID, "is nearly the class");
    assert_ok(add_with("\u03B4,\u0394,B\n2,1,3\n",
                       (tg_table_options){.columns = "[\"\u0394\", \"\u03B4\", \"b\"]"}));
    ASSERT_ARRAY("x", 1, 1, 2, 3);
}

TEST(inputs_and_labels_may_be_in_two_files) {
    tg_table_options options = {.size = sizeof options, .label_column = "kind"};
    assert_ok(add_file("pixels", put("x.csv", raw(BYTES("1,2\n3,4\n"))), options));
    assert_ok(tg_dataset_add_file_or_table(data, "y", put("y.csv", raw(BYTES("kind\nz\n\xE9\n"))), &options));
    ASSERT_ARRAY("pixels", 2, 1, 2, 3, 4);
    ASSERT_ARRAY("y", 2, 0, 1);
    assert_string_equal(tg_dataset_metadata(data, TG_METADATA_CLASSES), "[\"z\", \"\u00e9\"]");
}

TEST(true_and_false_are_one_and_zero) {
    assert_ok(add("a,true,y\n1.5,True,TRUE\n2.5,FALSE,true\n", "y"));
    ASSERT_ARRAY("x", 2, 1.5F, 1, 2.5F, 0);
    ASSERT_ARRAY("label", 2, 1, 1);
    assert_ok(add("a;true\nTrue;false\nFalse;true\n", NULL));
    ASSERT_ARRAY("x", 2, 1, 0, 0, 1);
    assert_ok(add("True,False\nFalse,False\n", NULL));
    ASSERT_ARRAY("x", 2, 1, 0, 0, 0);
    assert_ok(add_with("a,y\n1,TRUE\n",
                       (tg_table_options){.label_column = "y", .classes = "[\"False\", \"True\"]"}));
    ASSERT_ARRAY("label", 1, 1);
}

TEST(a_missing_value_is_never_a_class) {
    static const char *const markers[] = {"NA",   "N/A",  "n/a",  "NaN", "nan",   "NULL",
                                          "None", "<NA>", "#N/A", "?",   "#REF!", "."};
    for (int i = 0; i < TG_COUNT_OF(markers); i++) {
        char text[100];
        snprintf(text, sizeof text, "a,y\n1,cat\n2,%s\n3,dog\n", markers[i]);
        assert_fails(add(text, "y"), TG_INVALID, "is a missing value");
        snprintf(text, sizeof text, "a,y\n1,%s\n2,%s\n3,0\n", markers[i], markers[i]);
        assert_fails(add(text, "y"), TG_INVALID, "a missing value");
    }
    assert_fails(add("NA,NA\n1,2\n3,4\n", NULL), TG_INVALID, "row 1, column 1");
    assert_fails(add("a,y\n1,cat\n2,-\n3,dog\n", "y"), TG_INVALID,
                 "row 3, column 2 (y): '-' is a missing value");
    assert_ok(add("a,y\n1,-\n2,+\n", "y"));
    assert_ok(add("a,y\n1,none\n2,Na\n", "y"));
    assert_ok(add_with("a,y\n1,EU\n2,NA\n",
                       (tg_table_options){.label_column = "y", .classes = "[\"NA\", \"EU\"]"}));
    ASSERT_ARRAY("label", 2, 1, 0);
}

TEST(names_compare_in_one_unicode_form) {
    assert_ok(add("a,espe\u0300ce\n1,e\u0301lan\n2,\u00e9lan\n3,fox\n", "esp\u00e8ce"));
    ASSERT_ARRAY("label", 3, 1, 1, 0);
    assert_ok(add_with("a,y\n1,\u00e9lan\n",
                       (tg_table_options){.label_column = "y", .classes = "[\"x\", \"e\u0301lan\"]"}));
    ASSERT_ARRAY("label", 1, 1);
    assert_fails(add("a,y\n1,ox\n2,\uFF4F\uFF58\n", "y"), TG_INVALID, "is nearly the class");
}

#define REALS "0.5,1.5,2.5\n0.25,1.25,2.25\n0.75,1.75,2.75\n"
#define COUNTS "12,30,7\n15,31,9\n11,38,4\n"
#define PETS "3,9,cat\n8,2,dog\n1,7,cat\n"

static int64_t rows_read(const char *text, tg_table_options options) {
    assert_ok(add_with(text, options));
    return tg_dataset_find(data, "x")->shape.size[0];
}

TEST(a_header_is_never_a_sample_or_a_class) {
    static const char *const doubtful[] = {"2019,2020,2021\n" REALS,
                                           "2019,2020,2021\n" COUNTS,
                                           "1,2,3\n" REALS,
                                           "0,1,0\n" REALS,
                                           "0,1,2\n5,0,1\n2,2,0\n1,3,3\n",
                                           "400.5,410.5,420.5\n" REALS,
                                           "7157,672,1956\n" COUNTS,
                                           "4,6,kind\n" PETS};
    for (int i = 0; i < TG_COUNT_OF(doubtful); i++) {
        assert_fails(add(doubtful[i], "last"), TG_INVALID, "row 1 could be a header or a sample, since");
        assert_int_equal(
            rows_read(doubtful[i], (tg_table_options){.label_column = "last", .header = TG_HEADER_PRESENT}),
            3);
        assert_int_equal(
            rows_read(doubtful[i], (tg_table_options){.label_column = "last", .header = TG_HEADER_ABSENT}),
            4);
    }
    assert_int_equal(rows_read("0,1,2\n" REALS, (tg_table_options){0}), 3);
    assert_int_equal(rows_read("2019,2020,2021\n" COUNTS, (tg_table_options){.label_column = "2021"}), 3);
    assert_int_equal(rows_read("30,12,7\n" COUNTS, (tg_table_options){.columns = "[\"12\", \"30\"]"}), 3);
    assert_int_equal(rows_read("0,1,dog\n" PETS, (tg_table_options){.label_column = "last"}), 4);
    assert_int_equal(rows_read("4,6,ox\n" PETS, (tg_table_options){.label_column = "last",
                                                                   .classes = "[\"cat\", \"dog\", \"ox\"]"}),
                     4);
    assert_int_equal(rows_read("first,3\nsecond,4\nfirst,5\n", (tg_table_options){.label_column = "first"}),
                     3);
    assert_int_equal(rows_read("3,2,setosa,virginica\n" REALS, (tg_table_options){.label_column = "last"}),
                     3);
    assert_fails(add("1990,2000,kind\n15,2,ant\n25,1,bee\n", "last"), TG_INVALID, "could be a header");
    assert_fails(add("a,b,y\n" PETS "12,18,Total\n", "y"), TG_INVALID, "holds the totals");
    assert_ok(add("0,0\n0,1\n1,0\n1,1\n", NULL));
    assert_fails(add("0,1,kind\n" PETS "0,1,kind\n" PETS, "kind"), TG_INVALID, "row 5 repeats the header");
}

/* Random samples of the usual kinds, with no header, are read whole or rarely stopped. */
TEST(a_first_sample_is_never_lost) {
    tg_random random = {.key = 3};
    int stops = 0;
    for (int trial = 0; trial < 600; trial++) {
        char text[4096];
        char *end = text;
        int width = 2 + trial % 5;
        for (int cell = 0; cell < 30 * width; cell++) {
            double value = tg_random_normal(&random);
            end += sprintf(end, "%.*f%c", trial % 3 * 2, trial % 2 ? 50 * value : exp(value),
                           cell % width == width - 1 ? '\n' : ';');
        }
        if (add(text, NULL) == TG_OK)
            assert_int_equal(tg_dataset_find(data, "x")->shape.size[0], 30);
        else
            stops++;
    }
    assert_in_range(stops, 0, 12);
}

static tg_status add_labels(const char *text) {
    TG_TRY(add("a,b\n1,2\n3,4\n5,6\n", NULL));
    return tg_dataset_add_file_or_table(data, "y", put("y.csv", raw(text, strlen(text))),
                                        &(tg_table_options){.size = sizeof(tg_table_options)});
}

TEST(a_label_file_may_have_a_header) {
    static const char *const files[] = {
        "label\ncat\ndog\ndog\n",       "label\n0\n1\n1\n",    "type\ntype 1\ntype 2\ntype 2\n",
        ",kind\n0,cat\n1,dog\n2,dog\n", ",0\n0,0\n1,1\n2,1\n", "0\ncat\ndog\ndog\n",
        "sick\nFalse\nTrue\nTrue\n"};
    for (int i = 0; i < TG_COUNT_OF(files); i++) {
        assert_ok(add_labels(files[i]));
        ASSERT_ARRAY("y", 3, 0, 1, 1);
    }
    assert_ok(add_labels("cat\ndog\nox\n"));
    ASSERT_ARRAY("y", 3, 0, 1, 2);
    assert_fails(add_labels("0\n0\n1\n1\n"), TG_INVALID, "one row more than the inputs");
    assert_fails(add_labels("spam\nham\nspam\nham\n"), TG_INVALID, "one row more than the inputs");
}

TEST(columns_may_be_left_out) {
    const char *text = "id,a,b,note,kind\nx1,1.5,-2,,dog\nx2,0.1,300,old,cat\nx3,7,0.25,,dog\n";
    assert_ok(
        add_with(text, (tg_table_options){.label_column = "kind", .ignored_columns = "[\"1\", \"Note\"]"}));
    assert_clean();
    assert_fails(add_with(text, (tg_table_options){.label_column = "kind", .ignored_columns = "[\"ids\"]"}),
                 TG_INVALID, "no column 'ids' to leave out");
}

TEST(numbers_round_as_the_c_library_rounds_them) {
    tg_random random = {.key = 5};
    for (int trial = 0; trial < 20000; trial++) {
        char text[400];
        double value =
            ldexp((double)tg_random_below(&random, INT32_MAX), (int)tg_random_below(&random, 200) - 130);
        snprintf(text, sizeof text, trial % 2 ? "%.*e" : "%.*f",
                 (int)tg_random_below(&random, 80) >> trial % 3, trial % 5 ? value : -value);
        tg_decimal number;
        assert_true(tg_decimal_parse(text, &number));
        assert_memory_equal(&number.value, &(double){strtod(text, NULL)}, sizeof(double));
    }
    for (int trial = 0; trial < 20000; trial++) { /* short ones, which strtod is spared */
        char text[40];
        double value = (double)tg_random_below(&random, INT32_MAX) / pow(7, trial % 16);
        snprintf(text, sizeof text, "%.*f", (int)tg_random_below(&random, 16), trial % 3 ? value : -value);
        tg_decimal number;
        assert_true(tg_decimal_parse(text, &number));
        assert_memory_equal(&number.value, &(double){strtod(text, NULL)}, sizeof(double));
    }
    static const char *const others[] = {"",     "-",   ".",     "1,",      "e5",  "1e",
                                         "0x10", "inf", "1.2.3", "1,234.5", "1 2", "--1"};
    for (int i = 0; i < TG_COUNT_OF(others); i++) assert_false(tg_decimal_parse(others[i], &(tg_decimal){0}));
}

/* Rounding twice would go wrong for many of these. */
TEST(numbers_near_halfway_between_two_doubles_round_once) {
    tg_random random = {.key = 6};
    for (int trial = 0; trial < 20000; trial++) {
        double value = (double)(1 + tg_random_below(&random, INT32_MAX)) * pow(7, trial % 50 - 25);
        char text[80];
        snprintf(text, sizeof text, trial % 3 ? "%.*Le" : "%.*Lg", 17 + trial % 4,
                 ((long double)value + nextafter(value, trial % 7 ? INFINITY : 0)) / 2);
        tg_decimal number;
        assert_true(tg_decimal_parse(text, &number));
        assert_memory_equal(&number.value, &(double){strtod(text, NULL)}, sizeof(double));
    }
}

typedef struct listing {
    char text[200];
    size_t length, row_start, kept; /* up to the row's last cell that is not empty */
} listing;

static void list_cell(void *bytes, size_t length, void *context) {
    listing *list = context;
    const char *cell = length ? bytes : "";
    for (; length && strchr(" \t", *cell); length--) cell++;
    while (length && strchr(" \t", cell[length - 1])) length--;
    list->length += (size_t)sprintf(list->text + list->length, "%.*s|", (int)length, cell);
    if (length) list->kept = list->length;
}

static void end_listed_row(int ending, void *context) {
    (void)ending;
    listing *list = context;
    if (list->kept > list->row_start) list->text[list->kept++] = '/';
    list->length = list->row_start = list->kept;
    list->text[list->length] = '\0';
}

TEST(rows_split_as_libcsv_alone_splits_them) {
    static const char letters[] = "ab1,,, \t\n\"";
    tg_random random = {.key = 7};
    for (int trial = 0; trial < 3000; trial++) {
        char text[40] = "";
        for (int i = 0; i < trial % 39; i++) text[i] = letters[tg_random_below(&random, sizeof letters - 1)];
        const char separator = ",\t "[tg_random_below(&random, 3)];
        listing expected = {0}, found = {0};
        struct csv_parser parser;
        csv_init(&parser, 0);
        csv_set_delim(&parser, (unsigned char)separator);
        csv_parse(&parser, text, strlen(text), list_cell, end_listed_row, &expected);
        csv_fini(&parser, list_cell, end_listed_row, &expected);
        csv_free(&parser);
        tg_rows rows;
        for (tg_rows_open(text, separator, &rows); tg_rows_next(&rows) == TG_OK && rows.width;) {
            for (int32_t i = 0; i < rows.width; i++)
                found.length += (size_t)sprintf(found.text + found.length, "%s|", tg_rows_cell(&rows, i));
            found.text[found.length++] = '/';
        }
        tg_rows_close(&rows);
        assert_string_equal(found.text, expected.text);
    }
}

TEST(a_damaged_table_is_read_or_refused) {
    static const char letters[] = "01.,;\t\n\" e-a\xFF";
    tg_random random = {.key = 9};
    for (int trial = 0; trial < 2000; trial++) {
        char text[sizeof clean];
        memcpy(text, clean, sizeof clean);
        for (int i = 0; i <= trial % 12; i++)
            text[tg_random_below(&random, sizeof clean - 1)] =
                letters[tg_random_below(&random, sizeof letters)];
        tg_status status = add_with(text, (tg_table_options){.label_column = trial % 2 ? "last" : "kind",
                                                             .columns = trial % 3 ? NULL : "[\"b\", \"a\"]"});
        if (status != TG_OK) assert_fails(status, TG_INVALID, "t.csv");
    }
}

TEST(every_failed_allocation_is_reported) {
    tg_table_options options = {.label_column = "kind", .columns = "[\"b\", \"a\"]"};
    int64_t before = tg_alloc_count();
    assert_ok(add_with(clean, options));
    for (int64_t number = tg_alloc_count() - before; number > 0; number--) {
        tg_alloc_fail_at(tg_alloc_count() + number);
        assert_fails(add_with(clean, options), TG_NO_MEMORY, "memory");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spelling_gives_the_same_arrays),
        cmocka_unit_test(a_first_row_of_numbers_is_data),
        cmocka_unit_test(bad_tables_are_refused_with_their_row_and_column),
        cmocka_unit_test(a_later_table_follows_the_first),
        cmocka_unit_test(case_is_set_aside_in_every_script),
        cmocka_unit_test(inputs_and_labels_may_be_in_two_files),
        cmocka_unit_test(true_and_false_are_one_and_zero),
        cmocka_unit_test(a_missing_value_is_never_a_class),
        cmocka_unit_test(names_compare_in_one_unicode_form),
        cmocka_unit_test(a_header_is_never_a_sample_or_a_class),
        cmocka_unit_test(a_first_sample_is_never_lost),
        cmocka_unit_test(a_label_file_may_have_a_header),
        cmocka_unit_test(columns_may_be_left_out),
        cmocka_unit_test(numbers_round_as_the_c_library_rounds_them),
        cmocka_unit_test(numbers_near_halfway_between_two_doubles_round_once),
        cmocka_unit_test(rows_split_as_libcsv_alone_splits_them),
        cmocka_unit_test(a_damaged_table_is_read_or_refused),
        cmocka_unit_test(every_failed_allocation_is_reported),
    };
    int failures = cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
    tg_dataset_destroy(data);
    return failures;
}
