#include "graph/op.h"

static void print_values(const tg_graph *graph, const tg_value *values, int count, FILE *file) {
    for (int i = 0; i < count; i++) {
        const tg_value_info *info = tg_graph_info(graph, values[i]);
        if (i) fputs(", ", file);
        if (values[i] == TG_NO_VALUE) {
            fputs("-", file);
            continue;
        }
        fprintf(file, "%%%d %s%s", values[i], tg_dtype_name(info->type), tg_shape_text(&info->shape).text);
        if (info->name) fprintf(file, " \"%s\"", info->name);
    }
}

void tg_graph_print(const tg_graph *graph, FILE *file) {
    static const char *const phases[TG_PHASE_COUNT] = {"begin", "F", "I", "W", "update", "merge"};
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        fprintf(file, "%d %-6s %s: %s(", node->stage, phases[node->phase], node->layer, node->op->name);
        print_values(graph, node->inputs, node->input_count, file);
        fputs(node->output_count ? ") -> " : ")", file);
        print_values(graph, node->outputs, node->output_count, file);
        if (node->guard != TG_NO_VALUE) fprintf(file, " if %%%d", node->guard);
        fputc('\n', file);
    }
}
