/* Running out of memory, and null handles. The sanitizers' build is what finds a leak here. */
#include "tests/layers/trees.h"

/* Whatever a scenario holds, so that it can return at any point. */
typedef struct holdings {
    calls counts;
    tg_layer *root, *copy;
    tg_array bytes, y, dx;
    tg_param_scope *scope;
    tg_model *model;
    tg_backprop backprop;
    tg_updater *updater;
} holdings;

static void release(holdings *held) {
    tg_updater_destroy(held->updater);
    tg_backprop_release(&held->backprop);
    tg_param_scope_end(held->scope);
    tg_layer_release(held->root);
    tg_layer_release(held->copy);
    tg_model_destroy(held->model);
    tg_array_release(&held->bytes);
    tg_array_release(&held->y);
    tg_array_release(&held->dx);
}

/* Fails each allocation in turn. */
static void sweep(tg_status (*scenario)(holdings *)) {
    for (int64_t number = 1;; number++) {
        holdings held = {0};
        int64_t failing = tg_alloc_count() + number;
        tg_alloc_fail_at(failing);
        tg_status status = scenario(&held);
        bool was_reached = tg_alloc_count() >= failing;
        tg_alloc_fail_at(0);
        if (was_reached)
            assert_fails(status, TG_NO_MEMORY, "memory");
        else
            assert_ok(status);
        release(&held);
        if (was_reached) continue;
        assert_true(number > 50);
        return;
    }
}

static tg_layer *wrap(void *context, tg_layer *layer) {
    (void)context;
    return tg_layer_debug(layer, NULL, NULL);
}

static tg_status count_layer(void *count, tg_layer *layer) {
    *(int *)count += layer != NULL;
    return TG_OK;
}

static tg_status edit_and_store(holdings *held) {
    held->root =
        CHAIN(tg_layer_labelled("first", tg_layer_linear(2, 2)), tg_layer_clone(tg_layer_dropout(0), 2),
              tg_layer_add(TG_LAYERS(tg_layer_relu(), tg_layer_residual(tg_layer_softmax(1)))));
    tg_layer *first = tg_layer_child(held->root, 0);
    TG_TRY(tg_layer_initialize(held->root, NULL, NULL, 0));
    TG_TRY(tg_layer_add_grad(first, "b", ZEROS(2)));
    TG_TRY(tg_layer_set_ref(held->root, "first", first));
    TG_TRY(add_note(first, "note"));
    TG_TRY(tg_layer_set_dropout_rate(held->root, 0.5F));
    TG_TRY(tg_layer_insert_child(held->root, 1, tg_layer_retain(first)));
    TG_TRY(tg_layer_replace(held->root, first, CHAIN(tg_layer_retain(first)), NULL));
    TG_TRY(tg_layer_remove(held->root, tg_layer_child(held->root, 3), NULL));
    TG_TRY(tg_layer_walk(held->root, TG_WALK_BREADTH_FIRST, count_layer, &(int){0}));
    tg_param_override zeros = {tg_layer_id(first), {"b", TG_F32, TG_SHAPE(2), (float[2]){0}}};
    TG_TRY(tg_param_scope_begin(held->root, &zeros, 1, &held->scope));
    held->copy = tg_layer_wrap_all(tg_layer_copy(held->root), wrap, NULL);
    TG_TRY(tg_layer_to_bytes(held->copy, &held->bytes));
    return tg_layer_from_bytes(held->copy, held->bytes.data, (size_t)held->bytes.shape.size[0]);
}

static tg_status make_model(holdings *held) {
    held->root = CHAIN(tg_layer_linear(2, TG_INFER), custom_scale(&held->counts));
    TG_TRY(tg_layer_initialize(held->root, &(tg_array){.type = TG_F32, .shape = TG_SHAPE(1, 2)}, NULL, 0));
    TG_TRY(tg_layer_make_model(held->root, ZEROS(1, 2), NULL, &held->model));
    TG_TRY(tg_layer_write_weights(held->root, held->model));
    return tg_layer_read_weights(held->root, held->model);
}

static tg_status open_builtin(holdings *held) {
    return tg_model_open("gpt:layers=1,width=4,context=2", 0, &held->model);
}

static tg_status use_directly(holdings *held) {
    tg_optimizer adam;
    tg_optimizer_init(&adam, TG_OPTIMIZER_ADAM);
    held->root = CHAIN(tg_layer_linear(2, 2), custom_scale(&held->counts));
    TG_TRY(tg_layer_initialize(held->root, NULL, NULL, 0));
    TG_TRY(tg_layer_begin_update(held->root, ZEROS(1, 2), &held->y, &held->backprop));
    TG_TRY(tg_backprop_call(&held->backprop, &held->y, &held->dx));
    TG_TRY(tg_updater_create(&adam, &held->updater));
    TG_TRY(tg_layer_finish_update(held->root, held->updater));
    tg_array_release(&held->y);
    return tg_layer_predict(held->root, ZEROS(1, 2), &held->y);
}

TEST(every_allocation_may_fail) {
    sweep(edit_and_store);
    sweep(make_model);
    sweep(open_builtin);
    sweep(use_directly);
}

#define assert_refused(call) assert_fails(call, TG_INVALID, "")
#define assert_not_made(call) assert_refused(tg_layer_status(call))

static void try_every_call(tg_layer *bad, tg_layer *good) {
    tg_array array;
    tg_attribute attribute = TG_INTEGER("a", 1);
    tg_model *model = NULL;
    tg_param_scope *scope = NULL;
    tg_backprop backprop;
    assert_refused(tg_layer_set_name(bad, "a"));
    assert_refused(tg_layer_insert_child(bad, 0, tg_layer_relu()));
    assert_refused(tg_layer_insert_child(good, 0, bad));
    assert_refused(tg_layer_remove_child(bad, 0));
    assert_refused(tg_layer_declare(bad, TG_LAYER_DIM, "a"));
    assert_refused(tg_layer_unset(bad, TG_LAYER_DIM, "a"));
    assert_refused(tg_layer_get_dim(bad, "a", &(int64_t){0}));
    assert_refused(tg_layer_set_dim(bad, "a", 1, false));
    assert_refused(tg_layer_get_param(bad, "a", &array));
    assert_refused(tg_layer_set_param(bad, "a", ZEROS(1)));
    assert_refused(tg_layer_get_grad(bad, "a", &array));
    assert_refused(tg_layer_set_grad(bad, "a", ZEROS(1)));
    assert_refused(tg_layer_add_grad(bad, "a", ZEROS(1)));
    assert_refused(tg_layer_set_attr(bad, &attribute));
    assert_refused(tg_layer_get_attr(bad, "a", &attribute));
    assert_refused(tg_layer_get_ref(bad, "a", &good));
    assert_refused(tg_layer_set_ref(bad, "a", good));
    assert_refused(tg_layer_set_ref(good, "a", bad));
    assert_refused(add_note(bad, ""));
    assert_refused(tg_layer_walk(bad, TG_WALK_PRE_ORDER, count_layer, NULL));
    assert_refused(tg_layer_replace(bad, good, tg_layer_relu(), NULL));
    assert_refused(tg_layer_replace(good, bad, tg_layer_relu(), NULL));
    assert_refused(tg_layer_replace(good, good, bad, NULL));
    assert_refused(tg_layer_remove(bad, good, NULL));
    assert_refused(tg_layer_set_attr_on_all(bad, NULL, &attribute));
    assert_refused(tg_layer_set_dropout_rate(bad, 0));
    assert_refused(tg_param_scope_begin(bad, NULL, 0, &scope));
    assert_refused(tg_layer_to_bytes(bad, &array));
    assert_refused(tg_layer_from_bytes(bad, "", 0));
    assert_refused(tg_layer_check_bytes(bad, "", 0));
    assert_refused(tg_layer_save(bad, "unused"));
    assert_refused(tg_layer_load(bad, "unused"));
    assert_refused(tg_layer_make_model(bad, ZEROS(1), NULL, &model));
    assert_refused(tg_layer_read_weights(bad, NULL));
    assert_refused(tg_layer_write_weights(bad, NULL));
    assert_refused(tg_layer_initialize(bad, NULL, NULL, 0));
    assert_refused(tg_layer_output_shape(bad, ZEROS(1), &array));
    assert_refused(tg_layer_predict(bad, ZEROS(1), &array));
    assert_refused(tg_layer_begin_update(bad, ZEROS(1), &array, &backprop));
    assert_refused(tg_layer_finish_update(bad, NULL));
    assert_not_made(tg_layer_labelled("a", bad));
    assert_not_made(CHAIN(tg_layer_relu(), bad, tg_layer_relu()));
    assert_not_made(tg_layer_residual(bad));
    assert_not_made(tg_layer_clone(bad, 0));
    assert_not_made(tg_layer_tied_head(bad));
    assert_not_made(tg_layer_debug(bad, NULL, &(tg_context){tg_alloc(1, 1), .release = tg_free}));
    assert_not_made(tg_layer_copy(bad));
    assert_not_made(tg_layer_wrap_all(bad, wrap, NULL));
    assert_true(tg_layer_id(bad) == 0 && !tg_layer_name(bad) && !tg_layer_label(bad) &&
                !tg_layer_child(bad, 0));
    assert_true(!tg_layer_shim(bad, 0) && !tg_layer_part_name(bad, TG_LAYER_DIM, 0));
    assert_true(tg_layer_has(bad, TG_LAYER_DIM, "a") == TG_PRESENCE_UNKNOWN &&
                tg_layer_maybe_dim(bad, "a") == -1);
    assert_true(!tg_layer_maybe_param(bad, "a") && !tg_layer_maybe_attr(bad, "a") &&
                !tg_layer_maybe_ref(bad, "a"));
    tg_layer_release(tg_layer_retain(bad));
}

TEST(null_and_failed_layers_are_refused) {
    tg_layer *good = tg_layer_relu();
    try_every_call(NULL, good);
    try_every_call(tg_layer_linear(-1, 1), good);
    tg_layer_release(good);
}

TEST(other_null_arguments_are_refused) {
    tg_layer *layer = tg_layer_linear(1, 1);
    tg_array array;
    tg_updater *updater = NULL;
    assert_ok(tg_layer_initialize(layer, NULL, NULL, 0));
    assert_refused(tg_layer_set_name(layer, NULL));
    assert_refused(tg_layer_declare(layer, TG_LAYER_DIM, NULL));
    assert_refused(tg_layer_declare(layer, (tg_layer_part)9, "a"));
    assert_refused(tg_layer_get_dim(layer, "nO", NULL));
    assert_refused(tg_layer_get_param(layer, "W", NULL));
    assert_refused(tg_layer_set_param(layer, "W", NULL));
    assert_refused(tg_layer_set_param(layer, "W", &(tg_array){.shape = TG_SHAPE(1, 1)}));
    assert_refused(tg_layer_add_grad(layer, "W", NULL));
    assert_refused(tg_layer_set_attr(layer, NULL));
    assert_refused(tg_layer_add_shim(layer, NULL));
    assert_refused(tg_layer_add_shim(layer, &(tg_shim)TG_SHIM_INIT));
    assert_refused(tg_layer_walk(layer, TG_WALK_PRE_ORDER, NULL, NULL));
    assert_refused(tg_layer_set_attr_on_all(layer, NULL, NULL));
    assert_refused(tg_param_scope_begin(layer, NULL, 0, NULL));
    assert_refused(tg_layer_to_bytes(layer, NULL));
    assert_refused(tg_layer_from_bytes(layer, NULL, 1));
    assert_refused(tg_layer_save(layer, NULL));
    assert_refused(tg_layer_load(layer, NULL));
    assert_refused(tg_layer_make_model(layer, NULL, NULL, NULL));
    assert_refused(tg_layer_read_weights(layer, NULL));
    assert_refused(tg_layer_output_shape(layer, ZEROS(1), NULL));
    assert_refused(tg_layer_predict(layer, NULL, &array));
    assert_refused(tg_layer_predict(layer, ZEROS(1), NULL));
    assert_refused(tg_layer_begin_update(layer, ZEROS(1), &array, NULL));
    assert_refused(tg_layer_finish_update(layer, NULL));
    assert_refused(tg_backprop_call(NULL, ZEROS(1), &array));
    assert_refused(tg_backprop_call(&(tg_backprop){0}, ZEROS(1), &array));
    assert_refused(tg_updater_create(NULL, &updater));
    assert_refused(tg_updater_set_optimizer(NULL, NULL));
    assert_refused(tg_array_create(NULL, &array));
    assert_not_made(tg_layer_chain(NULL, 1));
    assert_not_made(tg_layer_operator(NULL, NULL, 0, NULL, 0));
    assert_not_made(tg_layer_operator("Neg", NULL, 1, NULL, 0));
    assert_not_made(tg_layer_conv(1, 1, NULL, true));
    assert_not_made(tg_layer_parameter(NULL, 1));
    assert_not_made(tg_layer_constant(NULL));
    assert_not_made(tg_layer_custom("a", NULL, NULL));
    assert_not_made(tg_layer_wrap_all(tg_layer_retain(layer), NULL, NULL));
    tg_array_release(NULL);
    tg_backprop_release(NULL);
    tg_layer_release(layer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_allocation_may_fail),
        cmocka_unit_test(null_and_failed_layers_are_refused),
        cmocka_unit_test(other_null_arguments_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
