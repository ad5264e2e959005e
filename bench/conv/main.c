/* Times the three passes of convolution layers on one core, through the operator's own tiling rule.
 *
 *     [TEGULA_ISA=avx2] bench_conv warm|cold|int16 [PART OF A LAYER'S NAME]
 *
 * Warm operands are in whatever cache holds them; cold ones move through 64 MB each, as a large step's do.
 * Each figure is the best of its samples, as a share of the multiply-add peak that was measured between them.
 * It counts the multiplications of a direct sum, padding included, so Winograd can exceed 100. In brackets is
 * the time over what the cost model predicts for a core with that peak.
 * With `int16` they are cold, and the passes that gain by that method take it. Those are starred, and their
 * forms are not timed. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "bench/kernels/inner.h"
#include "graph/op.h"
#include "graph/ops/conv.h"
#include "graph/ops/matmul.h"
#include "kernels/conv.h"
#include "scheduler/host_target.h"

enum { PASSES = 3, LEAST_SAMPLES = 5, ARENA_FLOATS = 16 << 20, ARENAS = TG_CONV_EPILOGUE + 1 };
static const double seconds_per_pass = 0.04;

/* One core's share of a layer, cut along the batch into blocks of `images`. */
typedef struct layer {
    const char *name;
    int64_t batch, images, side, inputs, outputs, taps, stride, pad, groups;
    bool transposed;
} layer;

static const layer layers[] = {
    {"cnn first", 32, 4, 28, 1, 32, 3, 1, 1, 1, false},
    {"cnn 3x3", 32, 16, 14, 32, 64, 3, 1, 1, 1, false},
    {"resnet20 first", 32, 8, 32, 3, 16, 3, 1, 1, 1, false},
    {"resnet20 3x3 narrow", 32, 4, 32, 16, 16, 3, 1, 1, 1, false},
    {"resnet20 3x3 middle", 32, 8, 16, 32, 32, 3, 1, 1, 1, false},
    {"resnet20 3x3 wide", 32, 32, 8, 64, 64, 3, 1, 1, 1, false},
    {"resnet20 strided", 32, 4, 32, 16, 32, 3, 2, 1, 1, false},
    {"resnet20 strided", 32, 8, 16, 32, 64, 3, 2, 1, 1, false},
    {"resnet20 skip", 32, 4, 32, 16, 32, 1, 2, 0, 1, false},
    {"resnet20 skip", 32, 8, 16, 32, 64, 1, 2, 0, 1, false},
    {"unet first", 16, 4, 28, 1, 16, 3, 1, 1, 1, false},
    {"unet 3x3", 16, 8, 14, 16, 32, 3, 1, 1, 1, false},
    {"unet 3x3", 16, 16, 7, 32, 64, 3, 1, 1, 1, false},
    {"unet 3x3", 16, 8, 14, 64, 32, 3, 1, 1, 1, false},
    {"unet 3x3", 16, 4, 28, 32, 16, 3, 1, 1, 1, false},
    {"unet transposed", 16, 16, 7, 64, 32, 2, 2, 0, 1, true},
    {"unet transposed", 16, 4, 14, 32, 16, 4, 2, 1, 1, true},
    {"unet last", 16, 4, 28, 16, 1, 1, 1, 0, 1, false},
    {"resnet50 first", 2, 1, 224, 3, 64, 7, 2, 3, 1, false},
    {"resnet50 3x3", 4, 1, 56, 64, 64, 3, 1, 1, 1, false},
    {"resnet50 3x3", 4, 2, 28, 128, 128, 3, 1, 1, 1, false},
    {"resnet50 3x3", 8, 8, 14, 256, 256, 3, 1, 1, 1, false},
    {"resnet50 3x3", 8, 8, 7, 512, 512, 3, 1, 1, 1, false},
    {"resnet50 strided", 4, 1, 56, 64, 128, 3, 2, 1, 1, false},
    {"resnet50 strided", 8, 4, 14, 256, 512, 3, 2, 1, 1, false},
    {"resnet50 strided", 4, 4, 28, 256, 256, 3, 2, 1, 1, false},
    {"mobilenet first", 2, 1, 224, 3, 32, 3, 2, 1, 1, false},
    {"mobilenet depthwise", 2, 1, 112, 32, 32, 3, 1, 1, 32, false},
    {"mobilenet depthwise", 2, 1, 56, 144, 144, 3, 2, 1, 144, false},
    {"mobilenet depthwise", 8, 1, 14, 512, 512, 3, 1, 1, 512, false},
    {"mobilenet depthwise", 8, 2, 7, 960, 960, 5, 1, 2, 960, false},
    {"other 5x5", 16, 8, 16, 32, 32, 5, 1, 2, 1, false},
    {"other 5x5", 4, 1, 28, 64, 192, 5, 1, 2, 1, false},
    {"other upsampling", 4, 1, 16, 256, 128, 4, 2, 1, 1, true},
    {"other downsampling", 4, 1, 56, 96, 192, 2, 2, 0, 1, false},
    {"other groups", 4, 1, 28, 256, 256, 3, 1, 1, 32, false},
    {"other groups", 4, 1, 56, 128, 128, 3, 1, 1, 32, false},
    {"other multiplier", 4, 1, 28, 64, 128, 3, 1, 1, 64, false},
    {"other depthwise", 4, 1, 28, 192, 192, 7, 1, 3, 192, false},
    {"other patches", 4, 1, 224, 3, 192, 16, 16, 0, 1, false},
    {"other to colour", 4, 1, 64, 64, 3, 3, 1, 1, 1, false},
    {"other one image", 1, 1, 8, 64, 64, 3, 1, 1, 1, false},
};

typedef struct bench {
    tg_isa isa;
    tg_target target;
    float *arenas; /* one for each operand, and scratch */
    bool is_cold, narrows;
    int64_t places[ARENAS - 1]; /* where the operands are in their arenas */
    double peak;                /* operations per second */
} bench;

static void sample_peak(bench *b) {
    const tg_vertex vertex = {.arguments = &(float){0}, .scratch = &(float){0}};
    const double start = tg_clock_seconds();
    tg_kernel_function(&tg_kernel_peak, b->isa)(&vertex);
    b->peak = fmax(b->peak, PEAK_FLOPS / (tg_clock_seconds() - start));
}

static void run_vertex(const bench *b, const tg_tiling *tiling, int64_t number) {
    tg_cell cell;
    tg_view views[ARENAS - 1];
    const tg_view *operands[ARENAS - 1] = {0};
    tg_grid_cell(&tiling->grid, number, &cell);
    for (int64_t i = 0; i < ARENAS - 1; i++) {
        if (tiling->operands[i].value == TG_NO_VALUE) continue;
        const tg_cover *cover = &tiling->operands[i].cover;
        tg_box region;
        tg_cover_region(cover, &cell, &region);
        tg_box_view(b->arenas + i * ARENA_FLOATS + b->places[i], TG_F32, &cover->shape, NULL, &region,
                    &views[i]);
        operands[i] = &views[i];
    }
    tg_kernel_function(tiling->kernel, b->isa)(&(tg_vertex){
        operands, ARENAS - 1, tiling->arguments, .scratch = b->arenas + (ARENAS - 1) * ARENA_FLOATS});
}

static void move_operands(bench *b, const tg_tiling *tiling) {
    for (int i = 0; i < ARENAS - 1; i++) {
        const int64_t floats = tg_round_up(tg_shape_count(&tiling->operands[i].cover.shape), TG_CACHE_LINE);
        b->places[i] = b->places[i] + 2 * floats <= ARENA_FLOATS ? b->places[i] + floats : 0;
    }
}

/* In cycles of the target. */
static double predict(const bench *b, const tg_tiling *tiling) {
    int64_t block[TG_MAX_AXES];
    for (int a = 0; a < tiling->grid.axis_count; a++) block[a] = tg_axis_block(&tiling->grid.axes[a]);
    tg_work work = tg_tiling_work(tiling, block);
    for (int i = 0; i < ARENAS - 1; i++)
        if (tiling->operands[i].value != TG_NO_VALUE)
            work.bytes += sizeof(float) * (double)tg_cover_largest(&tiling->operands[i].cover, &tiling->grid);
    work.bytes -= work.unread_bytes;
    return (double)tg_grid_vertex_count(&tiling->grid) * tg_cost_vertex_seconds(&b->target, &work) *
           b->target.clock_hz;
}

static void time_pass(bench *b, tg_graph *graph, const tg_node *pass, const layer *l, double flops) {
    tg_node copy = *pass, *node = &copy;
    if (b->narrows) node->op->narrow(graph, node, &b->target, TG_METHOD_INT16);
    tg_tiling tiling;
    tg_tiling_describe(graph, node, &b->target, &tiling);
    const tg_cover *first = &tiling.operands[0].cover;
    tiling.grid.axes[first->reach[0].axis].parts = (int32_t)(l->batch / l->images);
    double seconds = INFINITY;
    const double end = tg_clock_seconds() + seconds_per_pass;
    for (int sample = 0; sample < LEAST_SAMPLES || tg_clock_seconds() < end; sample++) {
        if (b->is_cold) move_operands(b, &tiling);
        const double start = tg_clock_seconds();
        for (int64_t v = 0; v < tg_grid_vertex_count(&tiling.grid); v++) run_vertex(b, &tiling, v);
        seconds = fmin(seconds, tg_clock_seconds() - start);
        sample_peak(b);
    }
    printf("  %6.0f %3.0f (%4.2f)%c", 1e6 * seconds, 100 * flops / seconds / b->peak,
           seconds * b->peak / b->target.f32_flops / predict(b, &tiling),
           node->attributes == pass->attributes ? ' ' : '*');
}

static const tg_node *maker_of(const tg_graph *graph, tg_value value) {
    return tg_graph_info(graph, tg_graph_storage(graph, value))->producer;
}

/* Returns false if the graph has failed, or the layer runs as a matrix product, which would skip the zeros.
 */
static bool build_passes(tg_graph *graph, const tg_target *target, const layer *l,
                         const tg_node **out_passes) {
    tg_conv_attributes attributes = tg_conv_uniform(l->stride, l->pad);
    attributes.groups = l->groups;
    const tg_shape weight = l->transposed ? TG_SHAPE(l->inputs, l->outputs / l->groups, l->taps, l->taps)
                                          : TG_SHAPE(l->outputs, l->inputs / l->groups, l->taps, l->taps);
    const tg_value x =
        tg_graph_source(graph, TG_ROLE_INPUT, "x", TG_F32, &TG_SHAPE(l->batch, l->side, l->side, l->inputs));
    const tg_value w = tg_graph_source(graph, TG_ROLE_PARAMETER, "w", TG_F32, &weight);
    const tg_node *node =
        maker_of(graph, (l->transposed ? tg_conv_transpose : tg_conv)(graph, x, w, &attributes));
    if (node) node = maker_of(graph, node->op->prepare(graph, node, target));
    if (!node || node->op == &tg_op_matmul) return false;
    tg_backward backward = {graph, node, .of_output = {node->outputs[0]}};
    out_passes[0] = node;
    for (int i = 1; i < PASSES; i++) out_passes[i] = maker_of(graph, node->op->gradient(&backward, i - 1));
    return graph->status == TG_OK;
}

static tg_status time_layer(bench *b, const layer *l) {
    tg_graph graph;
    const tg_node *passes[PASSES];
    tg_graph_init(&graph, 1);
    if (build_passes(&graph, &b->target, l, passes)) {
        const int64_t side = l->transposed ? l->side : (l->side + 2 * l->pad - l->taps) / l->stride + 1;
        const int64_t products =
            l->batch * side * side * l->taps * l->taps * l->inputs / l->groups * l->outputs;
        printf("%-19s %2d %3d %4d %4d %2d/%-2d", l->name, (int)l->batch, (int)l->side, (int)l->inputs,
               (int)l->outputs, (int)l->taps, (int)l->stride);
        for (int i = 0; i < PASSES; i++) time_pass(b, &graph, passes[i], l, 2 * (double)products);
        printf("\n");
    }
    const tg_status status = graph.status;
    tg_graph_release(&graph);
    return status;
}

int main(int argc, char **argv) {
    if (argc < 2 || argc > 3 ||
        (strcmp(argv[1], "warm") != 0 && strcmp(argv[1], "cold") != 0 && strcmp(argv[1], "int16") != 0)) {
        fprintf(stderr, "usage: %s warm|cold|int16 [PART OF A LAYER'S NAME]\n", argv[0]);
        return 2;
    }
    /* The operands stay zeros, since each pass would feed the next. Writing them maps the pages. */
    const size_t bytes = sizeof(float) * ARENAS * ARENA_FLOATS;
    bench b = {.arenas = tg_alloc_pages(bytes),
               .is_cold = strcmp(argv[1], "warm") != 0,
               .narrows = strcmp(argv[1], "int16") == 0};
    tg_status status = b.arenas ? tg_isa_choose(&b.isa) : TG_NO_MEMORY;
    if (status == TG_OK) status = tg_target_resolve(NULL, &b.target);
    if (status == TG_OK) {
        memset(b.arenas, 0, bytes);
        printf("%-14s batch side   in  out  taps%19s%20s%20s\n", "us, % of peak", "forward", "input gradient",
               "weight gradient");
    }
    for (int i = 0; status == TG_OK && i < TG_COUNT_OF(layers); i++)
        if (argc < 3 || strstr(layers[i].name, argv[2])) status = time_layer(&b, &layers[i]);
    if (status == TG_OK)
        printf("%s peak: %.0f GFLOP/s\n", tg_isa_name(b.isa), 1e-9 * b.peak);
    else
        fprintf(stderr, "%s\n", tg_last_error());
    tg_free_pages(b.arenas, bytes);
    return status != TG_OK;
}
