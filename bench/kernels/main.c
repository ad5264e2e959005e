/* Times the GEMM kernels on one core, for each instruction set, as a share of that set's multiply-add peak.
 *
 *     bench_kernels [plain|avx2|avx512|neon]...
 *     bench_kernels peak          only the chosen instruction set's peak, in GFLOP/s
 *
 * All the jobs and the peak take turns, so that they meet the same conditions. Each figure is given for the
 * best sample and for the median one; the two are far apart if another thread shares the core. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/shape.h"
#include "base/size.h"
#include "bench/kernels/inner.h"
#include "kernels/matmul.h"

enum {
    SAMPLES = 61,
    SAMPLE_FLOPS = 8000000,
    ARENA_FLOATS = 2 << 20,
    WEIGHT_FLOATS = 32 << 20 /* more than the last-level cache that one core can count on */
};

/* A block of a linear layer. Activations are cut from tensors whose rows are at least `row` long. */
typedef struct layer_block {
    int64_t batch, inputs, outputs, row;
} layer_block;

static const layer_block blocks[] = {
    {128, 784, 128, 512}, {128, 512, 128, 512}, {128, 256, 256, 512},  {64, 256, 256, 512},    /* mlp */
    {256, 256, 256, 0},   {256, 256, 192, 768}, {256, 256, 256, 1024}, {128, 1024, 256, 1024}, /* gpt */
    {64, 3136, 64, 128},                                                                       /* cnn */
    {37, 512, 256, 512},  {1, 512, 256, 512}};
static const layer_block tiny_block = {1, 10, 10, 0};
static const convolution layers[] = {
    {.side = 28, .inputs = 1, .outputs = 32},  {.side = 32, .inputs = 3, .outputs = 16},
    {.side = 32, .inputs = 16, .outputs = 16}, {.side = 16, .inputs = 32, .outputs = 32},
    {.side = 14, .inputs = 32, .outputs = 64}, {.side = 8, .inputs = 64, .outputs = 64}};

typedef enum pass { FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, PASS_COUNT } pass;

typedef struct job {
    const tg_kernel *kernel;
    tg_vertex vertex;
    int64_t flops;
    bool streamed; /* the weights move to fresh memory before each call */
    tg_view x, w, y, bias;
    const tg_view *operands[TG_MATMUL_EPILOGUE + TG_EPILOGUE_OPERANDS];
    tg_matmul_arguments arguments;
    convolution layer;
    double rates[SAMPLES]; /* operations per second, in ascending order once all are taken */
} job;

typedef struct bench {
    tg_isa isa;
    float *inputs, *outputs, *weights, *scratch;
    int64_t weight_cursor;
    int job_count;
    job jobs[1 + (2 * TG_COUNT_OF(blocks) + 1) * PASS_COUNT + 2 * TG_COUNT_OF(layers)];
} bench;

static job *add_job(bench *b, const tg_kernel *kernel, int64_t flops) {
    job *added = &b->jobs[b->job_count++];
    *added = (job){.kernel = kernel, .flops = flops};
    added->vertex = (tg_vertex){
        .operands = added->operands, .operand_count = TG_COUNT_OF(added->operands), .scratch = b->scratch};
    return added;
}

static tg_view activations(float *data, int64_t rows, int64_t columns, int64_t row) {
    tg_view view = tg_view_dense(data, TG_F32, &TG_SHAPE(rows, columns));
    view.stride[0] = tg_max(columns, row);
    return view;
}

static void add_linear_jobs(bench *b, layer_block block, bool streamed) {
    static const tg_matmul_arguments arguments[PASS_COUNT] = {{.packed_b = true, .relu = true},
                                                              {.packed_b = true, .transpose_b = true},
                                                              {.transpose_a = true, .packed_c = true}};
    const int64_t width = tg_min(tg_isa_panel_width(b->isa), tg_round_up(block.outputs, 16));
    for (pass which = FORWARD; which < PASS_COUNT; which++) {
        job *j = add_job(b, &tg_kernel_matmul, 2 * block.batch * block.inputs * block.outputs);
        j->streamed = streamed;
        j->x = activations(b->inputs, block.batch, block.inputs, block.row);
        j->y = activations(b->outputs, block.batch, block.outputs, block.row);
        j->bias = activations(b->weights, 1, block.outputs, 0);
        j->w = tg_view_dense(b->weights, TG_F32,
                             &TG_SHAPE(tg_ceil_div(block.outputs, width), block.inputs, width));
        const tg_view *operands[PASS_COUNT][TG_MATMUL_EPILOGUE + 1] = {
            {&j->x, &j->w, &j->y, [TG_MATMUL_EPILOGUE + TG_EPILOGUE_BIAS] = &j->bias},
            {&j->y, &j->w, &j->x},
            {&j->x, &j->y, &j->w}};
        memcpy(j->operands, operands[which], sizeof operands[which]);
        j->arguments = arguments[which];
        j->arguments.copy_a =
            j->arguments.transpose_a && tg_matmul_should_copy_a(j->x.stride[0], block.outputs, width);
        j->vertex.arguments = &j->arguments;
    }
}

static void add_convolution_jobs(bench *b, convolution layer) {
    layer.input = b->inputs;
    layer.weights = b->weights;
    layer.output = b->outputs;
    for (int gradient = 0; gradient < 2; gradient++) {
        job *j =
            add_job(b, &tg_kernel_convolution_pattern,
                    2 * layer.side * layer.side * TAPS_ACROSS * TAPS_ACROSS * layer.inputs * layer.outputs);
        j->layer = layer;
        j->layer.weight_gradient = gradient;
        j->vertex.arguments = &j->layer;
    }
}

static double take_sample(bench *b, job *j) {
    const tg_vertex_fn function = tg_kernel_function(j->kernel, b->isa);
    const int64_t calls = tg_clamp(SAMPLE_FLOPS / j->flops, 1, 1000);
    function(&j->vertex); /* warms the cache */
    const double start = tg_clock_seconds();
    for (int64_t i = 0; i < calls; i++) {
        if (j->streamed) {
            if (b->weight_cursor + tg_view_count(&j->w) > WEIGHT_FLOATS) b->weight_cursor = 0;
            j->w.data = b->weights + b->weight_cursor;
            b->weight_cursor += tg_view_count(&j->w);
        }
        function(&j->vertex);
    }
    return (double)(calls * j->flops) / (tg_clock_seconds() - start);
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Ends a line with the shares of `count` jobs, and returns the job after them. */
static const job *print_shares(const job *j, int count, double peak) {
    for (; count > 0; count--, j++)
        printf("  %3.0f (%3.0f)", 100 * j->rates[SAMPLES - 1] / peak, 100 * j->rates[SAMPLES / 2] / peak);
    printf("\n");
    return j;
}

static void report(const bench *b) {
    const job *j = b->jobs;
    const double peak = j->rates[SAMPLES - 1];
    printf("%s: percent of %.1f GFLOP/s, best (median)\npeak%22s", tg_isa_name(b->isa), 1e-9 * peak, "");
    j = print_shares(j, 1, peak);
    printf("%-30s%-33s%s\n", "linear", "weights in cache", "weights from memory");
    printf("batch inputs outputs   row    forward      input     weight    forward      input     weight\n");
    for (const layer_block *block = blocks; block < blocks + TG_COUNT_OF(blocks); block++) {
        printf("%5d %6d %7d %5d", (int)block->batch, (int)block->inputs, (int)block->outputs,
               (int)block->row);
        j = print_shares(j, 2 * PASS_COUNT, peak);
    }
    printf("3 x 3 convolution\n side inputs outputs          forward     weight\n");
    for (const convolution *layer = layers; layer < layers + TG_COUNT_OF(layers); layer++) {
        printf("%5d %6d %7d      ", (int)layer->side, (int)layer->inputs, (int)layer->outputs);
        j = print_shares(j, 2, peak);
    }
    printf("[1, 10] x [10, 10], best of forward, input and weight:");
    for (pass which = FORWARD; which < PASS_COUNT; which++, j++)
        printf(" %.0f ns", 1e9 * (double)j->flops / j->rates[SAMPLES - 1]);
    printf("\n\n");
}

static void time_instruction_set(bench *b) {
    b->job_count = 0;
    add_job(b, &tg_kernel_peak, PEAK_FLOPS)->vertex.arguments = b->inputs;
    for (int i = 0; i < 2 * TG_COUNT_OF(blocks); i++) add_linear_jobs(b, blocks[i / 2], i % 2);
    for (int i = 0; i < TG_COUNT_OF(layers); i++) add_convolution_jobs(b, layers[i]);
    add_linear_jobs(b, tiny_block, false);
    for (int sample = 0; sample < SAMPLES; sample++)
        for (int i = 0; i < b->job_count; i++) b->jobs[i].rates[sample] = take_sample(b, &b->jobs[i]);
    for (int i = 0; i < b->job_count; i++) qsort(b->jobs[i].rates, SAMPLES, sizeof(double), compare_doubles);
    report(b);
}

static int print_peak(void) {
    static bench b;
    static float numbers[2][TG_CACHE_LINE];
    if (tg_isa_choose(&b.isa) != TG_OK) return 2;
    b.scratch = numbers[0];
    job *peak = add_job(&b, &tg_kernel_peak, PEAK_FLOPS);
    peak->vertex.arguments = numbers[1];
    for (int sample = 0; sample < SAMPLES; sample++) peak->rates[sample] = take_sample(&b, peak);
    qsort(peak->rates, SAMPLES, sizeof(double), compare_doubles);
    printf("%.1f\n", 1e-9 * peak->rates[SAMPLES - 1]);
    return 0;
}

static bool is_named(int argc, char **argv, tg_isa isa) {
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], tg_isa_name(isa)) == 0) return true;
    return false;
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "peak") == 0) return print_peak();
    int named = 0;
    for (tg_isa isa = TG_ISA_PLAIN; isa < TG_ISA_COUNT; isa++)
        named += tg_isa_is_available(isa) && is_named(argc, argv, isa);
    if (named != argc - 1) {
        fprintf(stderr, "usage: %s [plain|avx2|avx512|neon]..., of those that this CPU has\n", argv[0]);
        return 2;
    }
    const size_t bytes = (3 * (size_t)ARENA_FLOATS + WEIGHT_FLOATS) * sizeof(float);
    float *memory = tg_alloc_pages(bytes);
    if (!memory) {
        fprintf(stderr, "%s\n", tg_last_error());
        return 1;
    }
    /* Zeros, since each pass feeds the next and anything else would overflow. Writing them maps the pages. */
    memset(memory, 0, bytes);
    static bench b;
    b.inputs = memory;
    b.outputs = b.inputs + ARENA_FLOATS;
    b.scratch = b.outputs + ARENA_FLOATS;
    b.weights = b.scratch + ARENA_FLOATS;
    for (b.isa = TG_ISA_PLAIN; b.isa < TG_ISA_COUNT; b.isa++)
        if (named ? is_named(argc, argv, b.isa) : tg_isa_is_available(b.isa)) time_instruction_set(&b);
    tg_free_pages(memory, bytes);
    return 0;
}
