#include <sys/stat.h>
#include <zip.h>

#include "base/alloc.h"
#include "base/number.h"
#include "base/random.h"
#include "base/shape.h"
#include "base/size.h"
#include "io/datasets/dataset.h"
#include "tests/formats/samples.h"

/* Every good sample holds the numbers 1 to 6 in the shape [2, 3]. */
#define LITTLE_I16 "\1\0\2\0\3\0\4\0\5\0\6\0"
#define BIG_I16 "\0\1\0\2\0\3\0\4\0\5\0\6"
#define IDX_U8 "\0\0\x08\2\0\0\0\2\0\0\0\3\1\2\3\4\5\6"
#define DICT(type, order, shape) "{'descr': " type ", 'fortran_order': " order ", 'shape': " shape ", }  \n"
#define TENSOR(type, shape, offsets)                                                                         \
    "{\"x\":{\"dtype\":\"" type "\",\"shape\":" shape ",\"data_offsets\":" offsets "}}"
#define NOTHING "\"__metadata__\":{}"

static sample plain_npy(void) {
    return npy(1, DICT("'<i2'", "False", "(2, 3)"), BYTES(LITTLE_I16));
}

static sample plain_safetensors(void) {
    return safetensors(TENSOR("I16", "[2,3]", "[0,12]"), BYTES(LITTLE_I16));
}

/* Members are called by `names`, which NULL ends. */
static const char *put_zip(const char *path, int method, const char *const *names, const sample *members) {
    zip_t *zip = zip_open(path, ZIP_CREATE | ZIP_TRUNCATE, NULL);
    assert_non_null(zip);
    for (int i = 0; names[i]; i++) {
        zip_source_t *source = zip_source_buffer(zip, members[i].bytes, members[i].size, 0);
        assert_int_equal(zip_file_add(zip, names[i], source, 0), i);
        assert_int_equal(zip_set_file_compression(zip, (zip_uint64_t)i, method, 0), 0);
    }
    assert_int_equal(zip_close(zip), 0);
    return path;
}

static const char *put_npz(const char *path, int method, sample member) {
    return put_zip(path, method, (const char *[]){"x.npy", NULL}, &member);
}

static void assert_one_to_six(const char *path, tg_dtype type) {
    tg_dataset *dataset = NULL;
    assert_ok(tg_dataset_create(&dataset));
    assert_ok(tg_dataset_add_file(dataset, "x", path));
    const tg_array *array = tg_dataset_find(dataset, "x");
    assert_int_equal(array->type, type);
    assert_true(tg_shape_equal(&array->shape, &TG_SHAPE(2, 3)));
    for (int i = 0; i < 6; i++) assert_true(tg_load_real(array->data, type, i) == i + 1);
    tg_dataset_destroy(dataset);
}

/* Touches every element, for the sanitizers. A failure must name the file and add nothing. */
static tg_status try_file(const char *path) {
    tg_dataset *dataset = NULL;
    TG_TRY(tg_dataset_create(&dataset));
    tg_status status = tg_dataset_add_file(dataset, "x", path);
    const tg_array *array = tg_dataset_find(dataset, "x");
    assert_int_equal(array != NULL, status == TG_OK);
    for (int64_t i = 0; array && i < tg_shape_count(&array->shape); i++)
        tg_load_real(array->data, array->type, i);
    if (status == TG_INVALID) assert_non_null(strstr(tg_last_error(), path));
    tg_dataset_destroy(dataset);
    return status;
}

TEST(every_format_is_told_by_its_contents) {
    assert_one_to_six(put("a.npz", raw(BYTES(IDX_U8))), TG_U8);
    assert_one_to_six(put_gzipped("b", raw(BYTES(IDX_U8))), TG_U8);
    assert_one_to_six(put("c", raw(BYTES("\0\0\x0b\2\0\0\0\2\0\0\0\3" BIG_I16))), TG_I16);
    assert_one_to_six(put_gzipped("d", raw(BYTES("\0\0\x0b\2\0\0\0\2\0\0\0\3" BIG_I16))), TG_I16);
    assert_one_to_six(put("données du jour.gz", plain_npy()), TG_I16);
    assert_one_to_six(put_gzipped("e", plain_npy()), TG_I16);
    assert_one_to_six(put("f", plain_safetensors()), TG_I16);
    assert_one_to_six(put_gzipped("g", plain_safetensors()), TG_I16);
    const char *spaced =
        "{\r\n\t\"\\u0078\" : {\"shape\": [2, 3], \"dtype\": \"I16\", \"data_offsets\": [0, 12]} , "
        "\"__metadata__\" : null\n} ";
    assert_one_to_six(put("s", safetensors(spaced, BYTES(LITTLE_I16))), TG_I16);
    assert_one_to_six(put_npz("h", ZIP_CM_STORE, plain_npy()), TG_I16);
    assert_one_to_six(put_npz("i", ZIP_CM_DEFLATE, plain_npy()), TG_I16);
}

TEST(a_safetensors_length_is_not_taken_for_a_pickle) {
    char header[0x280 + 1];
    snprintf(header, sizeof header, "%-640s", TENSOR("I16", "[2,3]", "[0,12]"));
    assert_one_to_six(put("a", safetensors(header, BYTES(LITTLE_I16))), TG_I16);
}

TEST(a_pipe_is_read_as_a_stream) {
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    sample file = plain_npy();
    assert_int_equal(write(ends[1], file.bytes, file.size), file.size);
    close(ends[1]);
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", ends[0]);
    assert_one_to_six(path, TG_I16);
    close(ends[0]);
}

TEST(npy_variants_give_the_same_numbers) {
    for (int version = 1; version <= 3; version++)
        assert_one_to_six(put("a", npy(version, DICT("'>i2'", "False", "(2, 3)"), BYTES(BIG_I16))), TG_I16);
    assert_one_to_six(put("a", npy(1, DICT("'|u1'", "True", "(2L, 3L)"), BYTES("\1\4\2\5\3\6"))), TG_U8);
    sample both = npy(1, DICT("'>f2'", "True", "(2, 3)"), BYTES("\x3c\0\x44\0\x40\0\x45\0\x42\0\x46\0"));
    assert_one_to_six(put("a", both), TG_F16);
    assert_one_to_six(put_npz("b", ZIP_CM_DEFLATE, both), TG_F16);
    const char *reordered = "{\"shape\":(2,3),\"fortran_order\":False,\"descr\":\"=f8\"}";
    assert_one_to_six(put("a", npy(1, reordered, (double[]){1, 2, 3, 4, 5, 6}, 48)), TG_F64);
}

TEST(fortran_order_reverses_all_the_axes) {
    uint64_t stored[24];
    for (int i = 0; i < 24; i++) stored[i / 12 + i / 4 % 3 * 2 + i % 4 * 6] = __builtin_bswap64((uint64_t)i);
    tg_dataset *dataset = NULL;
    sample file = npy(1, DICT("'>i8'", "True", "(2, 3, 4)"), stored, sizeof stored);
    assert_ok(tg_dataset_open(put_npz("a", ZIP_CM_STORE, file), &dataset));
    for (int i = 0; i < 24; i++)
        assert_int_equal(tg_load_integer(tg_dataset_find(dataset, "x")->data, TG_I64, i), i);
    tg_dataset_destroy(dataset);
}

/* A private mapping shows later writes to its file, where a copy would not. */
TEST(plain_files_and_stored_members_are_mapped) {
    const char *paths[] = {put("a", plain_npy()), put("b", plain_safetensors()),
                           put_npz("c", ZIP_CM_STORE, plain_npy())};
    for (int i = 0; i < TG_COUNT_OF(paths); i++) {
        tg_dataset *dataset = NULL;
        assert_ok(tg_dataset_create(&dataset));
        assert_ok(tg_dataset_add_file(dataset, "x", paths[i]));
        sample file = get(paths[i]);
        FILE *stream = fopen(paths[i], "r+b");
        fseek(stream, (uint8_t *)memmem(file.bytes, file.size, BYTES(LITTLE_I16)) - file.bytes, SEEK_SET);
        fputc(42, stream);
        fclose(stream);
        assert_int_equal(tg_load_integer(tg_dataset_find(dataset, "x")->data, TG_I16, 0), 42);
        tg_dataset_destroy(dataset);
    }
}

static int good_samples(sample *out) {
    int count = 0;
    out[count++] = raw(BYTES(IDX_U8));
    out[count++] = get(put_gzipped("made", raw(BYTES(IDX_U8))));
    out[count++] = npy(1, DICT("'>i2'", "True", "(2, 3)"), BYTES(BIG_I16));
    out[count++] = plain_safetensors();
    out[count++] = get(put_npz("stored", ZIP_CM_STORE, plain_npy()));
    out[count++] = get(put_npz("deflated", ZIP_CM_DEFLATE, plain_npy()));
    return count;
}

TEST(a_file_cut_off_anywhere_is_refused) {
    sample files[8];
    for (int i = good_samples(files) - 1; i >= 0; i--) {
        assert_ok(try_file(put("cut", files[i])));
        while (files[i].size-- > 0)
            assert_fails(try_file(put("cut", files[i])), TG_INVALID, files[i].size ? "cut off" : "empty");
    }
}

TEST(a_damaged_file_is_read_or_refused) {
    sample files[8];
    tg_random random = {.key = 1};
    for (int i = good_samples(files) - 1; i >= 0; i--)
        for (size_t place = 0; place < 3 * files[i].size; place++) {
            sample damaged = files[i];
            damaged.bytes[place / 3] = (uint8_t)tg_random_bits(&random);
            assert_in_range(try_file(put("damaged", damaged)), TG_OK, TG_UNSUPPORTED);
        }
}

TEST(checksums_are_checked) {
    sample file = get(put_npz("a", ZIP_CM_STORE, plain_npy()));
    *(uint8_t *)memmem(file.bytes, file.size, BYTES(LITTLE_I16)) = 9;
    assert_fails(try_file(put("a", file)), TG_INVALID, "checksum");
    file = get(put_gzipped("a", plain_npy()));
    file.bytes[file.size - 6] ^= 1;
    assert_fails(try_file(put("a", file)), TG_INVALID, "corrupt");
}

TEST(damage_to_a_member_does_not_pass_for_a_type_that_is_left_out) {
    sample members[] = {plain_npy(), npy(1, DICT("'<f4'", "False", "()"), "abcd", 4)};
    sample good = get(put_zip("good", ZIP_CM_STORE, (const char *[]){"x.npy", "y.npy", NULL}, members));
    assert_ok(try_file("good"));
    const char *const types[] = {"'<U4'", "'<f5'", "'<O4'", "[<f4'"};
    for (int i = 0; i < TG_COUNT_OF(types); i++) {
        sample damaged = good;
        memcpy(memmem(damaged.bytes, damaged.size, BYTES("'<f4'")), types[i], 5);
        assert_fails(try_file(put("damaged", damaged)), TG_INVALID,
                     "y.npy: the archive is cut off or corrupt");
    }
}

#define assert_refused(file, fragment) assert_fails(try_file(put("bad", file)), TG_INVALID, fragment)

TEST(absurd_and_foreign_files_are_refused_with_the_cause) {
    assert_fails(try_file("absent"), TG_INVALID, "No such file");
    assert_fails(try_file("."), TG_INVALID, "folder");
    assert_refused(raw(BYTES("height,width\n1,2\n3,4\n")), "not a safetensors");
    assert_refused(raw(BYTES("\x80\4\x95\5\0\0\0\0\0\0\0}\x94.")), "numpy.savez");
    assert_refused(raw(BYTES("BZh91AY&SY")), "bzip2");
    assert_refused(raw(BYTES("\x89HDF\r\n\x1a\n\0")), "HDF5");
    assert_refused(npy(1, DICT("'|O'", "False", "(2,)"), BYTES("\x80\4")), "pickled");
    assert_refused(npy(1, DICT("'<f4'", "False", "(99999999999, 99999999999)"), "", 0), "limit");
    assert_refused(npy(1, DICT("'<f4'", "False", "(1,1,1,1,1,1,1,1,1)"), "abcd", 4), "9 dimensions");
    assert_refused(npy(1, DICT("'<f4'", "False", "(-1,)"), "", 0), "corrupt");
    assert_refused(npy(4, DICT("'<f4'", "False", "()"), "abcd", 4), "version 4");
    assert_refused(raw(BYTES(IDX_U8 "\7")), "goes on past");
    assert_refused(safetensors(TENSOR("I16", "[2,3]", "[0,10]"), BYTES(LITTLE_I16)), "takes 12 bytes");
    assert_refused(safetensors(TENSOR("I16", "[2,3]", "[-12,0]"), BYTES(LITTLE_I16)), "offsets");
    const char *const tensors[] = {"{\"x\":1}",
                                   TENSOR("U8", "[0.0]", "[0,0]"),
                                   TENSOR("U8", "[0,1,1,1,1,1,1,1,1]", "[0,0]"),
                                   TENSOR("U8", "0", "[0,0]"),
                                   TENSOR("U8", "[0]", "[0]"),
                                   TENSOR("U8", "[0]", "[0,0,0]")};
    for (size_t i = 0; i < sizeof tensors / sizeof *tensors; i++)
        assert_refused(safetensors(tensors[i], "", 0), "tensor 'x'");
    const char *const headers[] = {"{",
                                   "{1:{}}",
                                   "{" NOTHING " ",
                                   "{" NOTHING ",}",
                                   "{" NOTHING "}}",
                                   "{" NOTHING "," NOTHING "}",
                                   "{\"__metadata__\" {}}",
                                   "{\"x",
                                   TENSOR("U8\t", "[0]", "[0,0]"),
                                   TENSOR("U8\xff", "[0]", "[0,0]"),
                                   TENSOR("U8", "[00]", "[0,0]"),
                                   TENSOR("U8", "[0,]", "[0,0]"),
                                   TENSOR("U8", "[0,99999999999999999999]", "[0,0]"),
                                   TENSOR("U8", "[0],\"shape\":[0]", "[0,0]")};
    for (size_t i = 0; i < sizeof headers / sizeof *headers; i++)
        assert_refused(safetensors(headers[i], "", 0), "header is corrupt");
    assert_refused(raw(BYTES("\xff\xff\xff\x7f\0\0\0\0{}")), "limit");
    sample huge = npy(1, DICT("'<f4'", "False", "(1000000, 1000000)"), "", 0);
    assert_fails(try_file(put_gzipped("bad", huge)), TG_INVALID, "cut off");
    assert_fails(try_file(put_npz("bad2", ZIP_CM_DEFLATE, huge)), TG_INVALID, "cut off");
    assert_fails(try_file(put_zip("bad3", ZIP_CM_STORE, (const char *[]){"model/data.pkl", NULL}, &huge)),
                 TG_INVALID, "torch.save");
}

TEST(a_safetensors_header_may_be_any_json) {
    const char *header =
        "{ \"\\u0078\" :\n{\"data_offsets\": [ -0 , 12 ], \"more\": [{\"a\": null}, 1.5],\r\t"
        "\"sh\\u0061pe\":[2 ,3], \"dtype\": \"I\\u00316\" } , \"\xC3\xA9\\\"\":"
        "{\"dtype\":\"U8\",\"shape\":[0],\"data_offsets\":[12,12]}}  ";
    assert_one_to_six(put("spaced", safetensors(header, BYTES(LITTLE_I16))), TG_I16);
    tg_dataset *dataset = NULL;
    assert_ok(tg_dataset_open("spaced", &dataset));
    assert_non_null(tg_dataset_find(dataset, "\xC3\xA9\""));
    tg_dataset_destroy(dataset);
}

TEST(names_rename_pick_and_may_not_clash) {
    sample members[] = {plain_npy(), npy(1, DICT("'<U1'", "False", "(1,)"), "a\0\0", 4), plain_npy()};
    put_zip("several", ZIP_CM_STORE, (const char *[]){"a.npy", "classes.npy", "b.npy", NULL}, members);
    tg_dataset *dataset = NULL;
    assert_ok(tg_dataset_create(&dataset));
    assert_fails(tg_dataset_add_file(dataset, NULL, put("one", plain_npy())), TG_INVALID, "x=one");
    assert_fails(tg_dataset_add_file(dataset, "c", "several"), TG_INVALID, "it holds a [2, 3], b [2, 3]");
    assert_ok(tg_dataset_add_file(dataset, "b", "several"));
    assert_fails(tg_dataset_add_file(dataset, NULL, "several"), TG_INVALID, "called 'b'");
    assert_null(tg_dataset_find(dataset, "a"));
    assert_ok(tg_dataset_add_file(dataset, "a", put("renamed", plain_safetensors())));
    assert_string_equal(tg_dataset_text(dataset).text, "b [2, 3], a [2, 3]");
    assert_null(tg_dataset_array(dataset, 2));
    tg_dataset_destroy(dataset);
}

TEST(a_folder_gives_each_half) {
    assert_int_equal(mkdir("set", 0700) | mkdir("set/raw", 0700), 0);
    put_gzipped("set/raw/train-images-idx3-ubyte.gz", raw(BYTES(IDX_U8)));
    put("set/raw/train-images-idx3-ubyte", raw(BYTES(IDX_U8)));
    put("set/raw/train-labels.idx1-ubyte", raw(BYTES("\0\0\x08\1\0\0\0\2\7\3")));
    tg_dataset *dataset = NULL;
    assert_ok(tg_dataset_create(&dataset));
    assert_false(tg_folder_has_half("set", TG_FOLDER_EVALUATION));
    put("set/raw/t10k-images-idx3-ubyte", raw(BYTES(IDX_U8)));
    assert_true(tg_folder_has_half("set", TG_FOLDER_EVALUATION));
    assert_fails(tg_dataset_add_folder(dataset, "set", TG_FOLDER_EVALUATION), TG_INVALID,
                 "no t10k-labels-idx1-ubyte");
    put("set/raw/t10k-labels-idx1-ubyte", raw(BYTES("\0\0\x08\1\0\0\0\2\7")));
    assert_fails(tg_dataset_add_folder(dataset, "set", TG_FOLDER_EVALUATION), TG_INVALID, "cut off");

    assert_ok(tg_dataset_add_folder(dataset, "set", TG_FOLDER_TRAINING));
    assert_string_equal(tg_dataset_text(dataset).text, "x [2, 3], y [2]");
    assert_int_equal(tg_dataset_find_entry(dataset, "x")->byte_range, TG_RANGE_SCALED);
    assert_int_equal(tg_dataset_find_entry(dataset, "y")->byte_range, TG_RANGE_UNSET);
    put("set/raw/letters-train-images-idx3-ubyte", raw(BYTES(IDX_U8)));
    assert_fails(tg_dataset_add_folder(dataset, "set", TG_FOLDER_TRAINING), TG_INVALID,
                 "different data sets");
    tg_dataset_destroy(dataset);
}

TEST(every_failed_allocation_is_reported) {
    sample files[8];
    for (int i = good_samples(files) - 1; i >= 0; i--) {
        int64_t before = tg_alloc_count();
        assert_ok(try_file(put("a", files[i])));
        for (int64_t number = tg_alloc_count() - before; number > 0; number--) {
            tg_alloc_fail_at(tg_alloc_count() + number);
            assert_fails(try_file("a"), TG_NO_MEMORY, "memory");
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_format_is_told_by_its_contents),
        cmocka_unit_test(a_safetensors_length_is_not_taken_for_a_pickle),
        cmocka_unit_test(a_pipe_is_read_as_a_stream),
        cmocka_unit_test(npy_variants_give_the_same_numbers),
        cmocka_unit_test(fortran_order_reverses_all_the_axes),
        cmocka_unit_test(plain_files_and_stored_members_are_mapped),
        cmocka_unit_test(a_file_cut_off_anywhere_is_refused),
        cmocka_unit_test(a_damaged_file_is_read_or_refused),
        cmocka_unit_test(checksums_are_checked),
        cmocka_unit_test(damage_to_a_member_does_not_pass_for_a_type_that_is_left_out),
        cmocka_unit_test(absurd_and_foreign_files_are_refused_with_the_cause),
        cmocka_unit_test(a_safetensors_header_may_be_any_json),
        cmocka_unit_test(names_rename_pick_and_may_not_clash),
        cmocka_unit_test(a_folder_gives_each_half),
        cmocka_unit_test(every_failed_allocation_is_reported),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
