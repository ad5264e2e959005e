/* Trees as bytes and files. */
#include <unistd.h>

#include "frontend/layers/stored.h"
#include "io/datasets/dataset.h"
#include "io/tensors/arrays.h"
#include "tests/layers/trees.h"
#include "tests/support/scratch.h"

static tg_layer *blank_tree(void) {
    tg_layer *shared = tg_layer_linear(TG_INFER, TG_INFER);
    assert_ok(add_note(shared, ""));
    return CHAIN(shared, tg_layer_dropout(0), tg_layer_residual(tg_layer_retain(shared)));
}

static tg_layer *full_tree(void) {
    tg_layer *root = blank_tree();
    tg_layer *shared = tg_layer_labelled("dense", tg_layer_child(root, 0));
    assert_ok(tg_layer_set_dim(shared, "nO", 2, false));
    assert_ok(tg_layer_set_param(shared, "W", REALS(TG_SHAPE(2, 1), 1, -2)));
    assert_ok(tg_layer_set_param(shared, "scalar", REALS((tg_shape){0}, 3)));
    assert_ok(tg_layer_set_attr(shared, &TG_TEXT("text", "caf\xc3\xa9")));
    assert_ok(tg_layer_set_attr(shared, &TG_INTEGERS("empty", NULL, 0)));
    assert_ok(tg_layer_set_attr(root, &TG_INTEGER("big", INT64_MIN)));
    assert_ok(tg_layer_set_dropout_rate(root, 0.1F));
    assert_ok(tg_layer_set_ref(root, "dense", shared));
    assert_ok(tg_layer_set_ref(root, "self", root));
    assert_ok(tg_layer_declare(root, TG_LAYER_REF, "later"));
    assert_ok(note_from_bytes(tg_layer_shim(shared, 0)->context.pointer, "state", 5));
    return root;
}

static tg_array bytes_of(tg_layer *root) {
    tg_array bytes;
    assert_ok(tg_layer_to_bytes(root, &bytes));
    return bytes;
}

static size_t size_of(const tg_array *bytes) {
    return (size_t)bytes->shape.size[0];
}

static void assert_writes(tg_layer *root, const tg_array *expected) {
    tg_array bytes = bytes_of(root);
    assert_same_array(&bytes, expected);
    tg_array_release(&bytes);
}

/* Each test gets the full tree's bytes, and a blank tree that it must leave blank unless it releases it. */
static tg_array stored, blank_bytes;
static tg_layer *blank;

static int set_up(void **state) {
    (void)state;
    tg_layer *full = full_tree();
    stored = bytes_of(full);
    tg_layer_release(full);
    blank = blank_tree();
    blank_bytes = bytes_of(blank);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    tg_layer_release(blank);
    tg_array_release(&stored);
    tg_array_release(&blank_bytes);
    return 0;
}

TEST(a_tree_comes_back_and_writes_the_same_bytes) {
    tg_layer *root = blank_tree();
    assert_ok(tg_layer_check_bytes(root, stored.data, size_of(&stored)));
    assert_writes(root, &blank_bytes);
    for (int round = 0; round < 2; round++)
        assert_ok(tg_layer_from_bytes(root, stored.data, size_of(&stored)));
    tg_layer *shared = tg_layer_child(root, 0);
    assert_string_equal(tg_layer_label(shared), "dense");
    assert_int_equal(tg_layer_maybe_dim(shared, "nO"), 2);
    assert_int_equal(tg_layer_has(shared, TG_LAYER_DIM, "nI"), TG_PRESENCE_UNSET);
    assert_same_array(tg_layer_maybe_param(shared, "W"), REALS(TG_SHAPE(2, 1), 1, -2));
    assert_same_array(tg_layer_maybe_param(shared, "scalar"), REALS((tg_shape){0}, 3));
    assert_int_equal(tg_layer_has(shared, TG_LAYER_PARAM, "b"), TG_PRESENCE_UNSET);
    assert_string_equal(tg_layer_maybe_attr(shared, "text")->text, "caf\xc3\xa9");
    assert_true(tg_layer_maybe_attr(root, "big")->integer == INT64_MIN);
    assert_true(tg_layer_maybe_attr(tg_layer_child(root, 1), "dropout_rate")->real == 0.1F);
    assert_ptr_equal(tg_layer_maybe_ref(root, "dense"), shared);
    assert_ptr_equal(tg_layer_maybe_ref(root, "self"), root);
    assert_int_equal(tg_layer_has(root, TG_LAYER_REF, "later"), TG_PRESENCE_UNSET);
    assert_string_equal(note_of(shared), "state");
    assert_writes(root, &stored);
    tg_layer_release(root);
}

TEST(a_file_holds_the_same_bytes_as_plain_safetensors) {
    const char *path = "saved-tree";
    tg_layer *root = full_tree();
    assert_ok(tg_layer_save(root, path));
    tg_layer_release(root);
    root = blank_tree();
    assert_ok(tg_layer_load(root, path));
    assert_writes(root, &stored);

    tg_dataset *arrays = NULL;
    assert_ok(tg_dataset_open(path, &arrays));
    assert_same_array(tg_dataset_find(arrays, "1.params.W"), REALS(TG_SHAPE(2, 1), 1, -2));
    tg_dataset_destroy(arrays);
    unlink(path);
    assert_fails(tg_layer_load(root, path), TG_INVALID, path);
    assert_int_not_equal(tg_layer_save(root, "/no/such/folder/tree"), TG_OK);
    tg_layer_release(root);
}

static void assert_refuses(tg_layer *root, const char *reason) {
    assert_fails(tg_layer_check_bytes(root, stored.data, size_of(&stored)), TG_INVALID, reason);
    assert_fails(tg_layer_from_bytes(root, stored.data, size_of(&stored)), TG_INVALID, reason);
    tg_layer_release(root);
}

TEST(another_tree_is_refused_with_the_difference) {
    assert_refuses(tg_layer_relu(), "has 4 layers and this one 1");
    assert_refuses(CHAIN(tg_layer_relu(), tg_layer_relu(), tg_layer_identity()),
                   "the stored layer is 'linear'");
    assert_refuses(CHAIN(CHAIN(tg_layer_relu()), tg_layer_relu()), "other children");
    tg_layer *root = blank_tree();
    assert_ok(add_note(root, ""));
    assert_refuses(root, "it has 1 shims, but the stored layer has 0");
    root = blank_tree();
    assert_ok(tg_layer_set_dim(tg_layer_child(root, 0), "nO", 3, false));
    assert_refuses(root, "its dimension 'nO' is 3, but the stored one is 2");
    root = blank_tree();
    assert_ok(tg_layer_set_param(tg_layer_child(root, 0), "W", ZEROS(2, 2)));
    assert_refuses(root, "its parameter 'W' is [2, 2], but the stored one is [2, 1]");
}

TEST(every_cut_and_flipped_bit_is_refused_and_changes_nothing) {
    uint8_t *bytes = stored.data;
    for (size_t i = 0; i < size_of(&stored); i++) {
        assert_int_not_equal(tg_layer_from_bytes(blank, bytes, i), TG_OK);
        bytes[i] ^= (uint8_t)(1 << i % 8);
        assert_int_not_equal(tg_layer_from_bytes(blank, bytes, size_of(&stored)), TG_OK);
        bytes[i] ^= (uint8_t)(1 << i % 8);
    }
    assert_writes(blank, &blank_bytes);
}

static tg_layer *alike_layers(void) {
    return CHAIN(tg_layer_linear(2, TG_INFER), tg_layer_linear(3, TG_INFER), tg_layer_linear(2, TG_INFER),
                 tg_layer_linear(3, TG_INFER));
}

TEST(layers_that_are_alike_are_described_once_and_keep_their_own_values) {
    tg_layer *root = alike_layers(), *other = alike_layers();
    assert_ok(tg_layer_initialize(root, REALS(TG_SHAPE(1, 3), 1, 2, 3), NULL, 0));
    tg_array bytes = bytes_of(root);
    assert_non_null(memmem(bytes.data, size_of(&bytes), "},1,2]", strlen("},1,2]")));
    assert_ok(tg_layer_from_bytes(other, bytes.data, size_of(&bytes)));
    for (int32_t i = 0; i < 4; i++)
        assert_same_array(tg_layer_maybe_param(tg_layer_child(other, i), "W"),
                          tg_layer_maybe_param(tg_layer_child(root, i), "W"));
    assert_writes(other, &bytes);
    tg_array_release(&bytes);
    tg_layer_release(root);
    tg_layer_release(other);
}

/* Checks the stored tree with one piece of its metadata changed, and a checksum that is right for that. */
static tg_status check_altered(const char *before, const char *after) {
    tg_contents contents = {.origin = "bytes"};
    tg_source source = tg_source_from_memory(stored.data, stored.shape.size[0]);
    assert_ok(tg_safetensors_read(&source, &contents));
    tg_metadata *metadata = contents.metadata.items; /* format, version, crc32, layers */
    tg_metadata *altered = strcmp(before, metadata[1].value) == 0 ? &metadata[1] : &metadata[3];
    const char *place = strstr(altered->value, before);
    assert_non_null(place);
    altered->value = tg_heap_format(&contents.heap, "%.*s%s%s", (int)(place - altered->value), altered->value,
                                    after, place + strlen(before));
    tg_stored_checksum checksum = tg_stored_checksum_begin(metadata[3].value);
    tg_array *arrays = TG_HEAP_NEW(&contents.heap, tg_array, contents.entries.count);
    for (int32_t i = 0; i < contents.entries.count; i++) {
        arrays[i] = contents.entries.items[i].array;
        tg_stored_checksum_add(&checksum, &arrays[i]);
    }
    metadata[2].value = checksum.text;
    char bytes[4096];
    FILE *file = fmemopen(bytes, sizeof bytes, "w");
    assert_ok(tg_safetensors_write(file, &(tg_array_list){arrays, contents.entries.count, metadata, 4}));
    size_t size = (size_t)ftell(file);
    fclose(file);
    tg_contents_release(&contents);
    return tg_layer_check_bytes(blank, bytes, size);
}

TEST(a_wrong_description_is_refused) {
    assert_ok(check_altered("\"nO\":2", "\"nO\":3"));
    assert_fails(check_altered("1", "3"), TG_UNSUPPORTED, "version '3'");
    assert_fails(check_altered("\"nO\":2", "\"nO\":-2"), TG_INVALID, "out of range");
    assert_fails(check_altered("\"nO\":2", "\"nO\":[]"), TG_INVALID, "not an integer");
    assert_fails(check_altered("\"kind\"", "\"sort\""), TG_INVALID, "incomplete");
    assert_fails(check_altered("\"dense\":1", "\"dense\":4"), TG_INVALID, "out of its tree");
    assert_fails(check_altered("\"refs\":{}", "\"refs\":{\"up\":0}"), TG_INVALID, "out of its tree");
    assert_fails(check_altered("\"b\":null", "\"b\":true"), TG_INVALID, "wrong name");
    assert_fails(check_altered(":\"real\"", ":\"real\",\"more\":\"real\""), TG_INVALID, "is missing");
    assert_fails(check_altered(":\"real\"", ":\"text\""), TG_INVALID, "not of its kind");
    assert_fails(check_altered(":\"real\"", ":7"), TG_INVALID, "no known kind");
    assert_fails(check_altered("[", "[["), TG_INVALID, "corrupt");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_tree_comes_back_and_writes_the_same_bytes),
        cmocka_unit_test_setup_teardown(a_file_holds_the_same_bytes_as_plain_safetensors, enter_scratch,
                                        leave_scratch),
        cmocka_unit_test(another_tree_is_refused_with_the_difference),
        cmocka_unit_test(every_cut_and_flipped_bit_is_refused_and_changes_nothing),
        cmocka_unit_test(layers_that_are_alike_are_described_once_and_keep_their_own_values),
        cmocka_unit_test(a_wrong_description_is_refused),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
