/* Walking, editing and copying trees. */
#include "tests/layers/trees.h"

typedef struct names {
    char text[256];
} names;

static tg_status append_name(void *context, tg_layer *layer) {
    names *seen = context;
    size_t used = strlen(seen->text);
    snprintf(seen->text + used, sizeof seen->text - used, "%s", tg_layer_name(layer));
    return TG_OK;
}

static names walk(tg_layer *root, tg_walk_order order) {
    names seen = {""};
    assert_ok(tg_layer_walk(root, order, append_name, &seen));
    return seen;
}

/* r(a(s, x), b(s), s), with a reference from r to s and to x. */
typedef struct sample {
    tg_layer *r, *a, *b, *s, *x;
} sample;

static sample make_sample(void) {
    sample tree = {.s = named("s", tg_layer_linear(1, 1)), .x = leaf("x")};
    tree.a = named("a", CHAIN(tree.s, tree.x));
    tree.b = named("b", CHAIN(tg_layer_retain(tree.s)));
    tree.r = named("r", CHAIN(tree.a, tree.b, tg_layer_retain(tree.s)));
    assert_ok(tg_layer_set_ref(tree.r, "s", tree.s));
    assert_ok(tg_layer_set_ref(tree.r, "x", tree.x));
    assert_ok(tg_layer_set_ref(tree.b, "s", tree.s));
    assert_ok(tg_layer_set_ref(tree.s, "self", tree.s));
    return tree;
}

TEST(combinators_are_named_after_their_children) {
    tg_layer *root =
        CHAIN(CHAIN(leaf("a"), leaf("b")), tg_layer_concatenate(1, TG_LAYERS(leaf("c"), leaf("d"))),
              tg_layer_add(TG_LAYERS(leaf("e"), leaf("f"))), tg_layer_residual(leaf("g")),
              tg_layer_clone(leaf("h"), 2));
    assert_string_equal(tg_layer_name(tg_layer_child(root, 0)), "a>>b");
    assert_string_equal(tg_layer_name(root), "a>>b>>c|d>>e+f>>residual(g)>>h>>h");
    tg_layer_release(root);
}

TEST(walks_visit_a_shared_layer_once) {
    sample tree = make_sample();
    assert_string_equal(walk(tree.r, TG_WALK_BREADTH_FIRST).text, "rabsx");
    assert_string_equal(walk(tree.r, TG_WALK_PRE_ORDER).text, "rasxb");
    assert_string_equal(walk(tree.r, TG_WALK_POST_ORDER).text, "sxabr");
    assert_fails(tg_layer_walk(tree.r, (tg_walk_order)3, append_name, NULL), TG_INVALID, "no order");
    tg_layer_release(tree.r);
}

static tg_status remove_from_root(void *root, tg_layer *layer) {
    return layer == root ? TG_OK : tg_layer_remove(root, layer, NULL);
}

TEST(a_visit_may_edit_the_tree) {
    sample tree = make_sample();
    assert_ok(tg_layer_walk(tree.r, TG_WALK_PRE_ORDER, remove_from_root, tree.r));
    assert_string_equal(walk(tree.r, TG_WALK_PRE_ORDER).text, "r");
    tg_layer_release(tree.r);
}

TEST(replacing_updates_every_parent_and_reference) {
    sample tree = make_sample();
    tg_layer *new_layer = leaf("n");
    bool found = false;
    assert_ok(tg_layer_replace(tree.r, tree.s, new_layer, &found));
    assert_true(found);
    assert_string_equal(walk(tree.r, TG_WALK_PRE_ORDER).text, "ranxb");
    assert_ptr_equal(tg_layer_child(tree.b, 0), new_layer);
    assert_ptr_equal(tg_layer_child(tree.r, 2), new_layer);
    assert_ptr_equal(tg_layer_maybe_ref(tree.r, "s"), new_layer);
    assert_ptr_equal(tg_layer_maybe_ref(tree.b, "s"), new_layer);

    assert_ok(tg_layer_replace(tree.r, tree.a, leaf("m"), NULL));
    assert_int_equal(tg_layer_has(tree.r, TG_LAYER_REF, "x"), TG_PRESENCE_UNSET);
    assert_ok(tg_layer_replace(tree.b, tree.r, leaf("unused"), &found));
    assert_false(found);
    tg_layer_release(tree.r);
}

TEST(a_replacement_may_contain_the_old_layer_but_not_its_parent) {
    sample tree = make_sample();
    assert_fails(tg_layer_replace(tree.r, tree.s, CHAIN(tg_layer_retain(tree.b)), NULL), TG_INVALID,
                 "contain itself");
    assert_fails(tg_layer_replace(tree.r, tree.r, leaf("n"), NULL), TG_INVALID, "is the root");
    assert_string_equal(walk(tree.r, TG_WALK_PRE_ORDER).text, "rasxb");
    assert_ptr_equal(tg_layer_maybe_ref(tree.r, "s"), tree.s);
    assert_ok(tg_layer_replace(tree.r, tree.s, named("w", CHAIN(tg_layer_retain(tree.s))), NULL));
    assert_string_equal(walk(tree.r, TG_WALK_PRE_ORDER).text, "rawsxb");
    assert_ptr_equal(tg_layer_maybe_ref(tree.s, "self"), tree.s);
    tg_layer_release(tree.r);
}

TEST(removing_unsets_references_to_what_has_left) {
    sample tree = make_sample();
    assert_ok(tg_layer_remove(tree.r, tree.a, NULL));
    assert_string_equal(walk(tree.r, TG_WALK_PRE_ORDER).text, "rbs");
    assert_int_equal(tg_layer_has(tree.r, TG_LAYER_REF, "x"), TG_PRESENCE_UNSET);
    assert_int_equal(tg_layer_has(tree.r, TG_LAYER_REF, "s"), TG_PRESENCE_SET);
    assert_ok(tg_layer_remove(tree.r, tree.s, NULL));
    assert_int_equal(tg_layer_child_count(tree.r), 1);
    assert_int_equal(tg_layer_child_count(tree.b), 0);
    assert_int_equal(tg_layer_has(tree.r, TG_LAYER_REF, "s"), TG_PRESENCE_UNSET);
    assert_int_equal(tg_layer_has(tree.b, TG_LAYER_REF, "s"), TG_PRESENCE_UNSET);
    tg_layer_release(tree.r);
}

/* It fails once the allowance is used up. */
static tg_layer *wrap(void *allowance, tg_layer *layer) {
    if (--*(int *)allowance >= 0) return named("w", tg_layer_residual(layer));
    return CHAIN(layer, tg_layer_dropout(2));
}

TEST(wrapping_gives_a_shared_layer_one_wrapper) {
    sample tree = make_sample();
    int allowance = 4;
    assert_fails(tg_layer_status(tg_layer_wrap_all(tg_layer_retain(tree.r), wrap, &allowance)), TG_INVALID,
                 "rate");
    assert_string_equal(walk(tree.r, TG_WALK_PRE_ORDER).text, "rasxb");
    allowance = 5;
    tg_layer *root = tg_layer_wrap_all(tree.r, wrap, &allowance);
    assert_string_equal(walk(root, TG_WALK_PRE_ORDER).text, "wrwawswxwb");
    tg_layer *wrapper = tg_layer_child(tree.a, 0);
    assert_ptr_equal(tg_layer_child(wrapper, 0), tree.s);
    assert_ptr_equal(tg_layer_child(tree.b, 0), wrapper);
    assert_ptr_equal(tg_layer_child(tree.r, 2), wrapper);
    assert_ptr_equal(tg_layer_maybe_ref(tree.r, "s"), wrapper);
    tg_layer_release(root);
}

TEST(a_copy_is_deep_and_keeps_sharing) {
    sample tree = make_sample();
    assert_ok(tg_layer_set_param(tree.s, "b", REALS(TG_SHAPE(1), 5)));
    assert_ok(tg_layer_set_grad(tree.s, "b", REALS(TG_SHAPE(1), 6)));
    assert_ok(tg_layer_set_attr(tree.s, &TG_TEXT("note", "kept")));
    assert_ok(add_note(tree.s, "shim"));
    tg_layer *copy = tg_layer_copy(tree.r);
    tg_layer *s = tg_layer_child(copy, 2);
    assert_int_not_equal(tg_layer_id(s), tg_layer_id(tree.s));
    param(tree.s, "b")[0] = 0;
    tg_layer_release(tree.r);

    assert_string_equal(walk(copy, TG_WALK_PRE_ORDER).text, "rasxb");
    assert_ptr_equal(tg_layer_child(tg_layer_child(copy, 1), 0), s);
    assert_ptr_equal(tg_layer_maybe_ref(copy, "s"), s);
    assert_ptr_equal(tg_layer_maybe_ref(s, "self"), s);
    assert_int_equal(tg_layer_maybe_dim(s, "nI"), 1);
    assert_int_equal(tg_layer_has(s, TG_LAYER_PARAM, "W"), TG_PRESENCE_UNSET);
    assert_true(param(s, "b")[0] == 5 && elements(tg_layer_maybe_grad(s, "b"))[0] == 6);
    assert_string_equal(tg_layer_maybe_attr(s, "note")->text, "kept");
    assert_string_equal(note_of(s), "shim");

    assert_ok(tg_layer_add_shim(
        s, &(tg_shim){sizeof(tg_shim), {.release = tg_free}, note_to_bytes, note_from_bytes}));
    assert_fails(tg_layer_status(tg_layer_copy(copy)), TG_INVALID, "needs a copy function");
    tg_layer_release(copy);
}

TEST(clones_have_their_own_weights) {
    tg_layer *first = tg_layer_linear(2, 2);
    tg_layer *root = tg_layer_clone(first, 3);
    assert_ptr_equal(tg_layer_child(root, 0), first);
    assert_string_equal(walk(root, TG_WALK_POST_ORDER).text, "linearlinearlinearlinear>>linear>>linear");
    tg_layer_release(root);
    root = tg_layer_clone(tg_layer_relu(), 0);
    assert_string_equal(walk(root, TG_WALK_POST_ORDER).text, "identity");
    tg_layer_release(root);
}

TEST(an_attribute_is_set_on_the_layers_of_a_name_that_have_it) {
    tg_layer *root =
        CHAIN(tg_layer_softmax(1), tg_layer_flatten(), leaf("softmax"), CHAIN(tg_layer_softmax(2)));
    assert_ok(tg_layer_set_attr_on_all(root, "softmax", &TG_INTEGER("axis", 7)));
    assert_int_equal(tg_layer_maybe_attr(tg_layer_child(root, 0), "axis")->integer, 7);
    assert_int_equal(tg_layer_maybe_attr(tg_layer_child(root, 1), "axis")->integer, 1);
    assert_null(tg_layer_maybe_attr(tg_layer_child(root, 2), "axis"));
    assert_int_equal(tg_layer_maybe_attr(tg_layer_child(tg_layer_child(root, 3), 0), "axis")->integer, 7);
    tg_layer_release(root);
}

TEST(the_dropout_rate_is_set_on_the_whole_tree) {
    tg_layer *deep = tg_layer_dropout(0);
    tg_layer *root = CHAIN(tg_layer_dropout(0.1F), tg_layer_residual(deep));
    assert_ok(tg_layer_set_dropout_rate(root, 0.25F));
    assert_fails(tg_layer_set_dropout_rate(root, -1), TG_INVALID, "at least 0");
    assert_true(tg_layer_maybe_attr(tg_layer_child(root, 0), "dropout_rate")->real == 0.25F);
    assert_true(tg_layer_maybe_attr(deep, "dropout_rate")->real == 0.25F);
    assert_null(tg_layer_maybe_attr(root, "dropout_rate"));
    tg_layer_release(root);
}

TEST(extreme_trees_are_edited_but_refused_as_models) {
    tg_layer *deep = tg_layer_relu();
    for (int i = 0; i < 50000; i++) deep = named("d", CHAIN(deep));
    tg_layer *doubling = tg_layer_identity();
    for (int i = 0; i < 80; i++) doubling = CHAIN(doubling, tg_layer_retain(doubling));
    tg_layer *copy = tg_layer_copy(deep);
    tg_model *model = NULL;
    assert_fails(tg_layer_make_model(copy, ZEROS(1), NULL, &model), TG_UNSUPPORTED, "nested more than");
    assert_fails(tg_layer_make_model(doubling, ZEROS(1), NULL, &model), TG_UNSUPPORTED, "uses more than");
    tg_layer_release(copy);
    tg_layer_release(deep);
    tg_layer_release(doubling);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(combinators_are_named_after_their_children),
        cmocka_unit_test(walks_visit_a_shared_layer_once),
        cmocka_unit_test(a_visit_may_edit_the_tree),
        cmocka_unit_test(replacing_updates_every_parent_and_reference),
        cmocka_unit_test(a_replacement_may_contain_the_old_layer_but_not_its_parent),
        cmocka_unit_test(removing_unsets_references_to_what_has_left),
        cmocka_unit_test(wrapping_gives_a_shared_layer_one_wrapper),
        cmocka_unit_test(a_copy_is_deep_and_keeps_sharing),
        cmocka_unit_test(clones_have_their_own_weights),
        cmocka_unit_test(an_attribute_is_set_on_the_layers_of_a_name_that_have_it),
        cmocka_unit_test(the_dropout_rate_is_set_on_the_whole_tree),
        cmocka_unit_test(extreme_trees_are_edited_but_refused_as_models),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
