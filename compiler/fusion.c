/* Fusion. A pointwise or row-wise node joins the latest cluster that it depends on, so that it finds its
 * input in cache and the input need never be stored. It moves up in the order to do so, but never past a use
 * of what it changes or a change of what it uses. Phases are never mixed, so the schedule has no say in the
 * result.
 *
 * A pointwise node that is left alone moves down instead, into the cluster of its only reader. */
#include "compiler/chain.h"
#include "compiler/passes.h"

/* By value: the last cluster to touch it, and the last to change it. */
typedef struct history {
    int32_t *touched, *changed;
} history;

static bool updates_input(const tg_node *node, int input) {
    return node->op->updates >> input & 1U;
}

static int32_t count_operands(const tg_node *node) {
    int32_t count = node->output_count + (node->guard != TG_NO_VALUE);
    for (int i = 0; i < node->input_count; i++) count += node->inputs[i] != TG_NO_VALUE;
    return count;
}

/* What runs once before the micro-batches is no obstacle to what runs in them. */
static int32_t latest_dependency(const tg_compiler *compiler, const history *past, const tg_node *node) {
    int32_t latest = TG_NONE;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        tg_value stored = tg_graph_storage(compiler->graph, node->inputs[i]);
        int32_t cluster = (int32_t)tg_max(compiler->cluster_of[stored], past->changed[stored]);
        if (cluster == TG_NONE) continue;
        if (node->phase == TG_PHASE_BEGIN ||
            compiler->clusters.items[cluster].nodes[0]->phase != TG_PHASE_BEGIN)
            latest = (int32_t)tg_max(latest, cluster);
    }
    return latest;
}

/* The result of the cluster's first node that the node would run on, or TG_NO_VALUE if it cannot join. */
static tg_value chain_for(const tg_compiler *compiler, const history *past, int32_t index,
                          const tg_node *node) {
    const tg_graph *graph = compiler->graph;
    const tg_cluster *cluster = &compiler->clusters.items[index];
    tg_value chain = cluster->chain;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        tg_value stored = tg_graph_storage(graph, node->inputs[i]);
        if ((updates_input(node, i) ? past->touched : past->changed)[stored] >= index) return TG_NO_VALUE;
        if (compiler->cluster_of[stored] != index) continue;
        const tg_node *producer = tg_graph_info(graph, stored)->producer;
        if (producer != cluster->nodes[0]) {
            /* A norm's statistics are not cut as the chain is. */
            if (producer->op->is_row_wise && stored != producer->outputs[0]) return TG_NO_VALUE;
            continue;
        }
        if (chain != TG_NO_VALUE && chain != stored) return TG_NO_VALUE;
        chain = stored;
    }
    return chain;
}

/* A row-wise node keeps its own covers, so the anchor's grid must be one that it could have had. */
static bool shares_blocks(const tg_compiler *compiler, int32_t index, const tg_tiling *anchor,
                          const tg_cover *chain, const tg_tiling *follower) {
    if (anchor->grid.axis_count != follower->grid.axis_count) return false;
    for (int a = 0; a < anchor->grid.axis_count; a++)
        if (anchor->grid.axes[a].extent != follower->grid.axes[a].extent ||
            anchor->grid.axes[a].granule % follower->grid.axes[a].granule != 0)
            return false;
    for (int i = 0; i < follower->operand_count; i++) {
        const tg_tiled *operand = &follower->operands[i];
        if (operand->value == TG_NO_VALUE) continue;
        const bool is_chained =
            i == follower->operand_count - 1 ||
            compiler->cluster_of[tg_graph_storage(compiler->graph, operand->value)] == index;
        if (is_chained && !tg_cover_equal(&operand->cover, chain)) return false;
    }
    return true;
}

/* Whether the cluster has room for a node that runs on the blocks of `chain`, and the node can. */
static bool can_follow(const tg_compiler *compiler, int32_t index, tg_value chain, const tg_node *node) {
    const tg_cluster *cluster = &compiler->clusters.items[index];
    const tg_node *first = cluster->nodes[0];
    /* Each operand may need a second block, to be converted in. */
    if (chain == TG_NO_VALUE || !first->op->tile || first->stage != node->stage ||
        first->phase != node->phase || first->loop != node->loop || first->trip_count != node->trip_count ||
        first->guard != node->guard || cluster->node_count == TG_MAX_FUSED ||
        2 * (cluster->operand_count + count_operands(node)) > TG_MAX_OPERANDS)
        return false;
    tg_tiling anchor;
    tg_tiling follower;
    tg_tiling_describe(compiler->graph, first, compiler->target, &anchor);
    tg_tiling_describe(compiler->graph, node, compiler->target, &follower);
    const tg_tiled *written = tg_tiling_writer_of(&anchor, chain);
    if (!written) return false;
    return node->op->is_pointwise ? tg_tiling_reads_pointwise(&follower, chain) &&
                                        tg_tiling_follow_chain(&follower, &written->cover)
                                  : shares_blocks(compiler, index, &anchor, &written->cover, &follower);
}

static bool joins(tg_compiler *compiler, const history *past, int32_t index, const tg_node *node) {
    tg_cluster *cluster = &compiler->clusters.items[index];
    tg_value chain = chain_for(compiler, past, index, node);
    if (!can_follow(compiler, index, chain, node)) return false;
    cluster->chain = chain;
    return true;
}

/* Puts the node among the cluster's, with `later` of them after it. */
static void add_to_cluster(tg_compiler *compiler, history *past, int32_t index, const tg_node *node,
                           int32_t later) {
    tg_cluster *cluster = &compiler->clusters.items[index];
    const tg_node **place = cluster->nodes + cluster->node_count++ - later;
    for (int32_t n = later; n > 0; n--) place[n] = place[n - 1];
    *place = node;
    cluster->operand_count += count_operands(node);
    for (int i = 0; i < node->output_count; i++) compiler->cluster_of[node->outputs[i]] = index;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        tg_value stored = tg_graph_storage(compiler->graph, node->inputs[i]);
        past->touched[stored] = (int32_t)tg_max(past->touched[stored], index);
        if (updates_input(node, i)) past->changed[stored] = index;
    }
}

/* Whether a value's node is a cluster of its own that could as well run later. Its inputs then live longer,
 * so only one may be as large as the value. */
static bool can_move_down(const tg_compiler *compiler, const history *past, tg_value value) {
    const tg_graph *graph = compiler->graph;
    const tg_node *node = tg_graph_info(graph, value)->producer;
    const int32_t index = compiler->cluster_of[value];
    const int64_t count = tg_shape_count(tg_graph_shape(graph, value));
    if (index == TG_NONE || compiler->clusters.items[index].node_count > 1 || !node->op->is_pointwise ||
        node->op->updates || node->output_count > 1 || compiler->reads[value] > 1 ||
        count < TG_LEAST_MOVED_ELEMENTS)
        return false;
    int large = 0;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        if (past->changed[tg_graph_storage(graph, node->inputs[i])] >= index) return false;
        large += tg_shape_count(tg_graph_shape(graph, node->inputs[i])) == count;
    }
    return large <= 1;
}

/* For the last node of a cluster. The clusters that its inputs leave are empty. */
static void gather_inputs(tg_compiler *compiler, history *past, int32_t index, const tg_node *node) {
    const tg_cluster *cluster = &compiler->clusters.items[index];
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] == TG_NO_VALUE) continue;
        tg_value stored = tg_graph_storage(compiler->graph, node->inputs[i]);
        const tg_node *producer = tg_graph_info(compiler->graph, stored)->producer;
        if (!can_move_down(compiler, past, stored) || !can_follow(compiler, index, cluster->chain, producer))
            continue;
        compiler->clusters.items[compiler->cluster_of[stored]].node_count = 0;
        add_to_cluster(compiler, past, index, producer, 1);
    }
}

static tg_status place_node(tg_compiler *compiler, history *past, const tg_node *node) {
    int32_t index =
        node->op->is_pointwise || node->op->is_row_wise ? latest_dependency(compiler, past, node) : TG_NONE;
    const bool follows = index != TG_NONE && joins(compiler, past, index, node);
    if (!follows) {
        index = compiler->clusters.count;
        TG_TRY(TG_PUSH(compiler->clusters, (tg_cluster){.chain = TG_NO_VALUE}));
    }
    add_to_cluster(compiler, past, index, node, 0);
    if (follows && !node->op->updates) gather_inputs(compiler, past, index, node);
    return TG_OK;
}

static void count_reads(tg_compiler *compiler) {
    const tg_graph *graph = compiler->graph;
    for (int32_t n = 0; n < graph->nodes.count; n++) {
        const tg_node *node = graph->nodes.items[n];
        if (node->guard != TG_NO_VALUE) compiler->reads[node->guard]++;
        for (int i = 0; !node->op->is_alias && i < node->input_count; i++)
            if (node->inputs[i] != TG_NO_VALUE) compiler->reads[tg_graph_storage(graph, node->inputs[i])]++;
    }
    for (int32_t r = 0; r < graph->results.count; r++)
        compiler->reads[tg_graph_storage(graph, graph->results.items[r].value)]++;
}

static void drop_empty_clusters(tg_compiler *compiler) {
    int32_t kept = 0;
    for (const tg_cluster *cluster = compiler->clusters.items; cluster != TG_END(compiler->clusters);
         cluster++) {
        for (int32_t n = 0; n < cluster->node_count; n++)
            for (int i = 0; i < cluster->nodes[n]->output_count; i++)
                compiler->cluster_of[cluster->nodes[n]->outputs[i]] = kept;
        if (cluster->node_count > 0) compiler->clusters.items[kept++] = *cluster;
    }
    compiler->clusters.count = kept;
}

tg_status tg_pass_fusion(tg_compiler *compiler) {
    const tg_graph *graph = compiler->graph;
    history past = {tg_compiler_table(compiler, graph->values.count),
                    tg_compiler_table(compiler, graph->values.count)};
    compiler->cluster_of = tg_compiler_table(compiler, graph->values.count);
    compiler->reads = TG_HEAP_NEW(&compiler->heap, int32_t, graph->values.count);
    if (!past.touched || !past.changed || !compiler->cluster_of || !compiler->reads) return TG_NO_MEMORY;
    count_reads(compiler);
    for (int32_t n = 0; n < graph->nodes.count; n++)
        if (!graph->nodes.items[n]->op->is_alias) TG_TRY(place_node(compiler, &past, graph->nodes.items[n]));
    drop_empty_clusters(compiler);
    return TG_OK;
}

void tg_clusters_print(const tg_compiler *compiler, FILE *file) {
    for (int32_t c = 0; c < compiler->clusters.count; c++) {
        const tg_cluster *cluster = &compiler->clusters.items[c];
        fprintf(file, "%d %s:", cluster->nodes[0]->stage, cluster->nodes[0]->layer);
        for (int32_t n = 0; n < cluster->node_count; n++) fprintf(file, " %s", cluster->nodes[n]->op->name);
        fputc('\n', file);
    }
}
