#include "runtime/engine/collective.h"

#include <string.h>

#include "base/number.h"
#include "base/shape.h"
#include "base/size.h"

/* An item is a run of one piece. The partial sums of all its rounds stay in the first cache. */
enum { RUN_ELEMENTS = 1024, RUN_BYTES = RUN_ELEMENTS * sizeof(double), MOST_LOCAL_ROUNDS = 12 };

struct tg_collective {
    const tg_engine *engine;
    const tg_mesh *mesh;
    const tg_channel *channel;
    tg_butterfly butterfly;
    int32_t local_rounds;
    int32_t source, destination; /* tensors */
    int64_t source_count, destination_count;
    int64_t element_bytes;           /* of a run. Sums are in f32, whatever the tensors' types */
    tg_site *sources, *destinations; /* by pipeline of this process */
};

typedef struct part part;
typedef void (*run_fn)(const part *self, int32_t index, int64_t first, int64_t count);

struct part {
    tg_segment segment;
    int32_t pipeline, member;
    int64_t runs; /* in each piece */
    run_fn work;
};

tg_status tg_collective_create(const tg_instance *instance, tg_collective **out_collective) {
    tg_engine *engine = instance->engine;
    const tg_mesh *mesh = &engine->storage.mesh;
    const tg_instruction *instruction = tg_instance_instruction(instance);
    const tg_channel *channel = &engine->program->channels.items[instruction->channel];
    tg_collective *self = *out_collective = TG_HEAP_NEW(&engine->heap, tg_collective, 1);
    tg_site *sites = TG_HEAP_NEW(&engine->heap, tg_site, 2 * (int64_t)mesh->pipelines.count);
    if (!self || !sites) return TG_NO_MEMORY;
    *self = (tg_collective){engine,           mesh,
                            channel,          tg_butterfly_of(tg_mesh_size(mesh, channel->axis)),
                            .sources = sites, .destinations = sites + mesh->pipelines.count};
    self->local_rounds = tg_local_round_count(channel, mesh);
    tg_instance each = *instance;
    for (int32_t i = 0; i < mesh->pipelines.count; i++) {
        each.pipeline = mesh->pipelines.first + i;
        self->sources[i] = tg_instance_site(&each, instruction->tensor);
        self->destinations[i] = tg_instance_site(&each, instruction->destination);
    }
    const tg_tensor *source = self->sources->tensor;
    const tg_tensor *destination = self->destinations->tensor;
    self->source = instruction->tensor;
    self->destination = instruction->destination;
    self->source_count = tg_shape_count(&source->shape);
    self->destination_count = tg_shape_count(&destination->shape);
    self->element_bytes = (int64_t)tg_dtype_bytes(tg_route_sums(channel->route) ? TG_F32 : channel->type);
    bool suits = tg_route_sums(channel->route)
                     ? (source->type == TG_F32 || tg_dtype_is_half(source->type)) &&
                           (destination->type == TG_F32 || tg_dtype_is_half(destination->type))
                     : source->type == channel->type && destination->type == channel->type;
    if (!suits)
        return tg_fail(TG_INVALID, "tensor '%s' does not have a type that suits channel %d", source->name,
                       instruction->channel);
    if (self->local_rounds <= MOST_LOCAL_ROUNDS) return TG_OK;
    return tg_fail(TG_UNSUPPORTED, "a process is limited to %d members of a collective; use more ranks",
                   1 << MOST_LOCAL_ROUNDS);
}

/* The pipeline of another member of the part's collective. It must be in this process. */
static int32_t pipeline_of(const part *self, int32_t member) {
    const tg_mesh *mesh = self->segment.collective->mesh;
    bool is_group = self->segment.collective->channel->axis == TG_AXIS_GROUP;
    return self->pipeline + (member - self->member) * (is_group ? 1 : mesh->members.count);
}

static const tg_site *source_of(const part *self, int32_t member) {
    const tg_collective *collective = self->segment.collective;
    return &collective->sources[pipeline_of(self, member) - collective->mesh->pipelines.first];
}

static const tg_site *destination_of(const part *self, int32_t member) {
    const tg_collective *collective = self->segment.collective;
    return &collective->destinations[pipeline_of(self, member) - collective->mesh->pipelines.first];
}

/* Where an element is, if those after it follow; or NULL. */
static char *address_of(const tg_site *site, int64_t position) {
    return site->is_isolated ? NULL : tg_site_address(site, 0) + position * site->element_bytes;
}

/* The same, if the tensor has a run's type. */
static void *run_in_place(const tg_collective *collective, const tg_site *site, int64_t position) {
    return site->element_bytes == collective->element_bytes ? address_of(site, position) : NULL;
}

char *tg_segment_in_place(const tg_segment *segment) {
    const tg_collective *self = segment->collective;
    const tg_channel *channel = self->channel;
    bool sums = channel->route == TG_ROUTE_REDUCE_SCATTER;
    const tg_site *whole = sums ? self->sources : self->destinations;
    const tg_tensor *shard = (sums ? self->destinations : self->sources)->tensor;
    bool is_padded = (self->butterfly.held[0] - 1) * channel->piece + segment->first + segment->count >
                     tg_shape_count(&whole->tensor->shape);
    if ((sums ? shard->type != TG_F32 : channel->route != TG_ROUTE_ALL_GATHER) ||
        channel->axis != TG_AXIS_REPLICAS || !shard->is_view ||
        shard->whole != (sums ? self->source : self->destination) || is_padded)
        return NULL;
    return address_of(whole, segment->first);
}

static void copy_run(const tg_collective *collective, const tg_site *site, int64_t position, int64_t count,
                     void *run, tg_direction direction) {
    if (tg_route_sums(collective->channel->route))
        tg_site_copy_reals(site, position, count, run, direction);
    else
        tg_site_copy(site, position, count, run, direction);
}

/* A source reads as zeros past its end. The buffer is used only if it must be. */
static const void *read_run(const part *self, int32_t member, int64_t position, int64_t count, void *buffer) {
    const tg_collective *collective = self->segment.collective;
    const tg_site *site = source_of(self, member);
    int64_t present = tg_clamp(collective->source_count - position, 0, count);
    const void *in_place = present == count ? run_in_place(collective, site, position) : NULL;
    if (in_place) return in_place;
    copy_run(collective, site, position, present, buffer, TG_FROM_TENSOR);
    memset((char *)buffer + present * collective->element_bytes, 0,
           (size_t)((count - present) * collective->element_bytes));
    return buffer;
}

/* What lies past a destination's end is dropped. */
static void write_run(const part *self, int32_t member, int64_t position, int64_t count,
                      const void *elements) {
    const tg_collective *collective = self->segment.collective;
    const tg_site *site = destination_of(self, member);
    count = tg_clamp(collective->destination_count - position, 0, count);
    if (count == 0 || elements == address_of(site, position)) return;
    copy_run(collective, site, position, count, (void *)elements, TG_INTO_TENSOR);
}

typedef struct sum {
    const part *part;
    int64_t position, count; /* in the sources */
} sum;

/* What a member would hold at a place of its list after some rounds. It is left in `out`, unless it is just a
 * source's. `out` may be the member's own source. The scratch has a run for each round. */
static const float *partial_sum(const sum *self, int32_t member, int32_t rounds, int32_t place, float *out,
                                float *scratch) {
    const tg_butterfly *butterfly = &self->part->segment.collective->butterfly;
    while (rounds > 0 && place >= tg_butterfly_moved(butterfly, rounds - 1)) rounds--;
    if (rounds-- == 0) return read_run(self->part, member, self->position, self->count, out);
    const float *own = partial_sum(self, member, rounds, place, out, scratch);
    const float *received = partial_sum(self, tg_butterfly_from(butterfly, member, rounds), rounds,
                                        place + butterfly->held[rounds + 1], scratch, scratch + RUN_ELEMENTS);
    tg_add_floats(out, own, received, self->count);
    return out;
}

static const float *local_sum(const part *self, int32_t place, int64_t first, int64_t count, float *out) {
    const tg_collective *collective = self->segment.collective;
    int64_t piece = tg_butterfly_piece(&collective->butterfly, self->member, place);
    float scratch[MOST_LOCAL_ROUNDS * RUN_ELEMENTS];
    return partial_sum(&(sum){self, piece * collective->channel->piece + first, count}, self->member,
                       collective->local_rounds, place, out, scratch);
}

/* Each of these takes `count` elements from `first` of a piece. */

static void reduce_scatter(const part *self, int32_t index, int64_t first, int64_t count) {
    float buffer[RUN_ELEMENTS];
    float *out = run_in_place(self->segment.collective, destination_of(self, self->member), first);
    write_run(self, self->member, first, count, local_sum(self, index, first, count, out ? out : buffer));
}

static void all_reduce(const part *self, int32_t index, int64_t first, int64_t count) {
    const tg_collective *collective = self->segment.collective;
    int64_t position = self->member * collective->channel->piece + first;
    if (position >= collective->destination_count) return;
    float buffer[RUN_ELEMENTS];
    const float *sums = local_sum(self, index, first, count, buffer);
    for (int32_t member = 0; member < collective->butterfly.held[0]; member++)
        write_run(self, member, position, count, sums);
}

static void all_gather(const part *self, int32_t piece, int64_t first, int64_t count) {
    char buffer[RUN_BYTES];
    write_run(self, self->member, piece * self->segment.collective->channel->piece + first, count,
              read_run(self, piece, first, count, buffer));
}

static void all_to_all(const part *self, int32_t sender, int64_t first, int64_t count) {
    char buffer[RUN_BYTES];
    int64_t piece = self->segment.collective->channel->piece;
    write_run(self, self->member, sender * piece + first, count,
              read_run(self, sender, self->member * piece + first, count, buffer));
}

static void take_shard(const part *self, int32_t index, int64_t first, int64_t count) {
    (void)index;
    char buffer[RUN_BYTES];
    int64_t position = self->member * self->segment.collective->channel->piece + first;
    write_run(self, self->member, first, count, read_run(self, self->member, position, count, buffer));
}

static char *run_in_bucket(const part *self, int32_t member, int32_t place, int64_t first) {
    const tg_segment *segment = &self->segment;
    return tg_bucket_cell(segment->bucket, pipeline_of(self, member), place) + segment->offset +
           (first - segment->first) * segment->collective->element_bytes;
}

static void pack_sums(const part *self, int32_t place, int64_t first, int64_t count) {
    float *out = (float *)run_in_bucket(self, self->member, place, first);
    const float *sums = local_sum(self, place, first, count, out);
    if (sums != out) memcpy(out, sums, (size_t)count * sizeof *out);
}

static void pack_piece(const part *self, int32_t place, int64_t first, int64_t count) {
    char *out = run_in_bucket(self, self->member, place, first);
    const char *elements =
        read_run(self, self->member, place * self->segment.collective->channel->piece + first, count, out);
    if (elements != out) memcpy(out, elements, (size_t)(count * self->segment.collective->element_bytes));
}

static void unpack_piece(const part *self, int32_t place, int64_t first, int64_t count) {
    write_run(self, self->member, first, count, run_in_bucket(self, self->member, place, first));
}

/* A piece has come to the member of this rank that would hand it on in the local rounds. */
static void unpack_all(const part *self, int32_t piece, int64_t first, int64_t count) {
    const tg_collective *collective = self->segment.collective;
    int32_t holder = self->member ^ ((self->member ^ piece) % (1 << collective->local_rounds));
    int64_t position = piece * collective->channel->piece + first;
    const char *source = piece == self->member ? address_of(source_of(self, piece), first) : NULL;
    if (collective->channel->route == TG_ROUTE_ALL_GATHER && source &&
        source == address_of(destination_of(self, piece), position))
        return;
    write_run(
        self, self->member, position, count,
        run_in_bucket(self, holder, tg_butterfly_position(&collective->butterfly, holder, piece), first));
}

static void unpack_received(const part *self, int32_t sender, int64_t first, int64_t count) {
    const tg_collective *collective = self->segment.collective;
    write_run(self, self->member, sender * collective->channel->piece + first, count,
              run_in_bucket(self, self->member, collective->butterfly.held[0] + sender, first));
}

/* By route and kind of work. Some take one piece, and others all that a list has at that point. */
static const struct {
    run_fn run;
    bool takes_all;
} works[][TG_SEGMENT_UNPACK + 1] = {
    [TG_ROUTE_REDUCE_SCATTER] = {{reduce_scatter, false}, {pack_sums, true}, {unpack_piece, false}},
    [TG_ROUTE_ALL_GATHER] = {{all_gather, true}, {pack_piece, false}, {unpack_all, true}},
    [TG_ROUTE_ALL_REDUCE] = {{all_reduce, false}, {pack_sums, true}, {unpack_all, true}},
    [TG_ROUTE_ALL_TO_ALL] = {{all_to_all, true}, {pack_piece, true}, {unpack_received, true}},
    [TG_ROUTE_SHARD] = {{take_shard, false}}};

static void run_part(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    const part *self = context;
    if (tg_engine_has_failed(self->segment.collective->engine)) return;
    for (int64_t item = begin; item < end; item++) {
        int64_t done = item % self->runs * RUN_ELEMENTS;
        self->work(self, (int32_t)(item / self->runs), self->segment.first + done,
                   tg_min(self->segment.count - done, RUN_ELEMENTS));
    }
}

tg_status tg_segment_task(const tg_instance *instance, const tg_segment *segment, tg_segment_work work,
                          tg_task *out_task) {
    const tg_collective *collective = segment->collective;
    const tg_route route = collective->channel->route;
    const int32_t members = collective->butterfly.held[0];
    part self = {*segment, instance->pipeline,
                 tg_mesh_place(collective->mesh, instance->pipeline, collective->channel->axis),
                 tg_ceil_div(segment->count, RUN_ELEMENTS), works[route][work].run};
    int64_t pieces = !works[route][work].takes_all ? 1
                     : work == TG_SEGMENT_PACK     ? collective->butterfly.held[collective->local_rounds]
                                                   : members;
    bool reads_all = tg_route_sums(route) && work != TG_SEGMENT_UNPACK;
    int64_t bytes = (reads_all ? members : pieces) * segment->count * collective->sources->element_bytes;
    *out_task = (tg_task){.function = run_part,
                          .context = tg_heap_copy(&instance->engine->heap, &self, sizeof self),
                          .count = pieces * self.runs,
                          .seconds = tg_copy_seconds(instance->engine, bytes)};
    return out_task->context ? TG_OK : TG_NO_MEMORY;
}
