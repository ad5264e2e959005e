/* Predictions and updates on a tree. A root that is itself a custom layer has nothing to compile, and is
 * simply called. */
#include <string.h>

#include "base/number.h"
#include "runtime/executor/executor.h"
#include "runtime/layers/programs.h"

/* One forward pass in training, with what its backward pass needs. */
typedef struct update {
    tg_layer *root;
    tg_array x;
    tg_shape output_shape;
    tg_tree_program *backward;
    tg_tape tape;
    tg_progress progress; /* which decides the dropout masks */
    tg_backprop custom;   /* of a root that is a custom layer */
} update;

typedef struct results {
    const tg_array *arrays;
    int32_t count;
} results;

static const tg_array *find_result(const results *given, const char *name, const char *suffix) {
    size_t length = strlen(name);
    for (int32_t i = 0; i < given->count; i++) {
        const char *own = given->arrays[i].name;
        if (strncmp(own, name, length) == 0 && strcmp(own + length, suffix) == 0) return &given->arrays[i];
    }
    return NULL;
}

/* `dy` and `pass` may be NULL. */
static tg_status call(const tg_tree_program *program, const tg_array *x, const tg_array *dy, update *pass,
                      results *out_results) {
    tg_array inputs[] = {*x, dy ? *dy : *x};
    inputs[0].name = TG_LAYER_INPUT;
    inputs[1].name = "label";
    TG_TRY(tg_tree_program_upload(program));
    if (pass) program->executor->progress = pass->progress;
    tg_hosts_use_tape(program->emitter.hosts, pass ? &pass->tape : NULL);
    return tg_executor_call(program->executor, inputs, dy ? 2 : 1, NULL, &out_results->arrays,
                            &out_results->count);
}

static tg_status run_forward(tg_layer *root, tg_tree_pass which, const tg_array *x, update *pass,
                             tg_array *out_y) {
    if (root->functions.forward)
        return tg_host_forward(root, &root->functions, x, out_y, pass ? &pass->custom : NULL);
    tg_tree_program *program = NULL;
    results given = {0};
    /* It is taken now, so that a later edit of the tree cannot make it differ from the forward one. */
    if (pass) TG_TRY(tg_tree_program_acquire(root, TG_PASS_BACKWARD, x, &pass->backward));
    TG_TRY(tg_tree_program_acquire(root, which, x, &program));
    tg_status status = call(program, x, NULL, pass, &given);
    if (status == TG_OK && pass) status = tg_tree_program_read_statistics(program);
    if (status == TG_OK) status = tg_array_create(find_result(&given, TG_LAYER_OUTPUT, ""), out_y);
    tg_tree_program_release(program);
    return status;
}

static tg_status enter(tg_layer *root) {
    if (root->is_running)
        return tg_fail(TG_INVALID, "layer '%s' is already running; a custom layer may run only its children",
                       root->name);
    tg_layer_retain(root)->is_running = true;
    return TG_OK;
}

static tg_status leave(tg_layer *root, tg_status status) {
    root->is_running = false;
    tg_layer_release(root);
    return status;
}

static tg_status check_arguments(const tg_layer *root, const tg_array *x, const tg_array *out_y) {
    TG_TRY(tg_layer_status(root));
    TG_TRY(tg_explain(tg_array_check_given(x, true), "the input of layer '%s'", root->name));
    return out_y ? TG_OK : tg_fail(TG_INVALID, "out_y is NULL");
}

static tg_status predict(tg_layer *root, tg_tree_pass which, const tg_array *x, tg_array *out_y) {
    TG_TRY(check_arguments(root, x, out_y));
    TG_TRY(enter(root));
    return leave(root, run_forward(root, which, x, NULL, out_y));
}

tg_status tg_layer_predict(tg_layer *root, const tg_array *x, tg_array *out_y) {
    return predict(root, TG_PASS_PREDICT, x, out_y);
}

tg_status tg_layer_predict_sample(tg_layer *root, const tg_array *x, tg_array *out_y) {
    return predict(root, TG_PASS_SAMPLE, x, out_y);
}

/* Zeros where there is no gradient to give, and no data for an input that is not real. */
static tg_status give_input_gradient(const update *pass, const tg_array *gradient, tg_array *out_dx) {
    *out_dx = (tg_array){.type = TG_F32, .shape = pass->x.shape};
    return tg_dtype_is_float(pass->x.type) ? tg_array_create(gradient ? gradient : out_dx, out_dx) : TG_OK;
}

static tg_status run_backward(update *pass, const tg_array *dy, tg_array *out_dx) {
    if (pass->custom.call) return tg_backprop_call(&pass->custom, dy, out_dx);
    if (!pass->backward) return give_input_gradient(pass, NULL, out_dx);
    results given = {0};
    TG_TRY(call(pass->backward, &pass->x, dy, pass, &given));
    const tg_tree_weights *weights = &pass->backward->emitter.weights;
    for (int32_t i = 0; i < weights->list.count; i++) {
        const tg_tree_weight *weight = &weights->list.items[i];
        const tg_array *gradient = find_result(&given, weight->name, ".grad");
        if (gradient) TG_TRY(tg_layer_add_grad(weight->layer, weight->spec.param, gradient));
    }
    return give_input_gradient(pass, find_result(&given, TG_LAYER_INPUT, ".grad"), out_dx);
}

static tg_status call_update(void *context, const tg_array *dy, tg_array *out_dx) {
    update *pass = context;
    if (!tg_shape_equal(&dy->shape, &pass->output_shape))
        return tg_fail(TG_INVALID, "the output of layer '%s' was %s, but its gradient is %s",
                       pass->root->name, tg_shape_text(&pass->output_shape).text,
                       tg_shape_text(&dy->shape).text);
    TG_TRY(enter(pass->root));
    return leave(pass->root, run_backward(pass, dy, out_dx));
}

static void release_update(void *context) {
    update *pass = context;
    tg_backprop_release(&pass->custom);
    tg_tape_release(&pass->tape);
    tg_tree_program_release(pass->backward);
    tg_array_release(&pass->x);
    tg_layer_release(pass->root);
    tg_free(pass);
}

tg_status tg_layer_begin_update(tg_layer *root, const tg_array *x, tg_array *out_y,
                                tg_backprop *out_backprop) {
    TG_TRY(check_arguments(root, x, out_y));
    TG_REQUIRE(out_backprop);
    update *pass = TG_NEW(update, 1);
    if (!pass) return TG_NO_MEMORY;
    pass->root = tg_layer_retain(root);
    pass->progress = (tg_progress){
        .size = sizeof(tg_progress), .seed = root->seed, .steps = root->update_count++, .loss_scale = 1};
    tg_status status = tg_array_create(x, &pass->x);
    if (status == TG_OK) status = enter(root);
    if (status == TG_OK) status = leave(root, run_forward(root, TG_PASS_FORWARD, &pass->x, pass, out_y));
    if (status != TG_OK) {
        release_update(pass);
        return status;
    }
    pass->output_shape = out_y->shape;
    *out_backprop = (tg_backprop){call_update, release_update, pass};
    return TG_OK;
}

tg_status tg_backprop_call(const tg_backprop *backprop, const tg_array *dy, tg_array *out_dx) {
    if (!backprop || !backprop->call || !out_dx)
        return tg_fail(TG_INVALID, "the backprop is NULL or has been released, or out_dx is NULL");
    TG_TRY(tg_explain(tg_array_check_given(dy, true), "the output's gradient"));
    tg_array dx = {0};
    tg_status status = TG_CALL_BACK(backprop->call(backprop->context, dy, &dx));
    if (status == TG_OK) status = tg_explain(tg_array_check_given(&dx, false), "the input's gradient");
    if (status == TG_OK)
        *out_dx = dx;
    else
        tg_array_release(&dx);
    return status;
}

void tg_backprop_release(tg_backprop *backprop) {
    if (!backprop) return;
    if (backprop->release) backprop->release(backprop->context);
    *backprop = (tg_backprop){0};
}
