/* The program form: tensors mapped to tiles, compute sets, and instructions that order them. A program
 * describes one replica, and one member of each stage's tensor-parallel group. It is data: the engine runs it
 * and the simulator prices it. */
#ifndef TG_TILES_PROGRAM_H
#define TG_TILES_PROGRAM_H

#include <stdio.h>

#include "base/alloc.h"
#include "base/channel.h"
#include "base/shape.h"
#include "tegula/vertex.h"
#include "tiles/cost.h"
#include "tiles/mapping.h"

enum { TG_NONE = -1, TG_MAX_OPERANDS = 48, TG_MAX_CALL_OPERANDS = 24, TG_SLOT_CLASSES = 3 };

typedef struct tg_tensor {
    const char *name, *layer;
    tg_dtype type;
    tg_shape shape;
    int32_t device;
    tg_mapping mapping;
    /* A transient tensor lives from the first instruction that touches it to the last, counting an
     * instruction that is called several times where it is first called. Any other is always live, as one
     * that steers a repeat or an `if` must be. */
    bool is_transient;
    bool is_state;     /* always live, in memory that is the state's and not the program's */
    bool is_offloaded; /* always live, dense, in the device's large memory: a vertex sees only a copy of its
                          region */
    /* Where a device has one arena, a view has no room of its own: it is the replica's shard of `whole`,
     * where that lies. The room of a whole tensor is then padded for its count of shards. */
    bool is_view;
    int32_t whole, shard_count;
    /* A stashed tensor has several copies; a call's frame says which one its slot class uses. */
    int32_t slot_count, slot_class;
} tg_tensor;

/* Of one slot, dense and without padding. */
static inline int64_t tg_tensor_bytes(const tg_tensor *tensor) {
    return tg_shape_bytes(&tensor->shape, tensor->type);
}

typedef struct tg_operand {
    int32_t tensor; /* TG_NONE: a block that exists only while the vertex runs */
    tg_dtype type;
    tg_access access;
    tg_cover cover;
    int32_t hidden_rank; /* leading dimensions, of size 1 in every region, that the vertex does not see */
    /* Of a written operand. Bit i: it may be given the memory of operand i, if that tensor is not needed
     * again. */
    uint64_t may_overwrite;
    /* Set by the exchange plan. A local block, or a region that some tile cannot use where it lies, is at
     * `offset` in the vertex's workspace. */
    bool in_workspace;
    int64_t offset;
} tg_operand;

/* When a serialised vertex makes a call. The first two are bits. */
typedef enum tg_call_time {
    TG_AFTER_SLICES,
    TG_IN_FIRST_SLICE,
    TG_IN_LATER_SLICES,
    TG_IN_EVERY_SLICE
} tg_call_time;

typedef struct tg_call {
    const char *name;
    tg_vertex_fn function;
    const void *arguments;
    int32_t operand_count;
    int8_t operands[TG_MAX_CALL_OPERANDS]; /* places among the group's operands, or TG_NONE */
    tg_call_time time;
} tg_call;

/* Vertices that follow one formula. Each makes the calls in order. */
typedef struct tg_vertex_group {
    tg_grid grid;
    tg_operand *operands;
    int32_t operand_count;
    tg_call *calls;
    int32_t call_count;
    tg_work work; /* of the largest vertex */
    /* Set by the exchange plan. The workspace holds scratch, from its first 64-byte boundary, then local
     * blocks and streamed regions, then exchanged regions. */
    int64_t local_bytes, workspace_bytes;
    /* Only operands that are read, and local blocks, are sliced. The workspace holds one slice of each. */
    tg_slicing slicing;
    /* The `if` of one device, which holds up no other: the last operand is one bool. Where that is false a
     * vertex makes no calls, and only writes zeros to the operands whose bits are set in `cleared`. */
    bool is_conditional;
    uint64_t cleared;
} tg_vertex_group;

/* Moves one operand's regions between their owners and the workspaces of a group's vertices. */
typedef struct tg_transfer {
    int32_t group, operand;
    bool returns;  /* after the vertex, to the owners */
    int64_t bytes; /* that cross between tiles */
} tg_transfer;

/* A compiled set is one group. A hand-written one is a table of groups of one vertex each. No vertex reads or
 * writes what another vertex of the set writes. */
typedef struct tg_compute_set {
    const char *name, *layer;
    const char *origin; /* in the user's model, or NULL */
    int32_t device;
    tg_vertex_group *groups;
    int32_t group_count;
    int64_t trip_count; /* in a `for`, and else 0. The flops and bytes below are those of all the trips */
    double flops;       /* by the definition of its operator, however the kernel does them */
    /* Of one trip as a single kernel, which touches each element once. It is all in the first of an
     * operator's sets, and those that combine its partial results have none. */
    tg_work uncut;
    /* The trips of the `while` loops around it that a plan counts, or 0. Its flops count them too. */
    int64_t expected_runs;
    bool is_recomputation;
    int32_t segment; /* of its node */
    /* Set by the exchange plan. */
    TG_LIST(tg_transfer) transfers; /* in the order of groups */
    int64_t exchange_bytes;
    int64_t busiest_tile_bytes; /* the most that one tile receives and returns */
} tg_compute_set;

/* What a call passes to its body. Instructions outside calls see zeros, with `first_micro_batch` set. */
typedef struct tg_frame {
    int32_t micro_batch;
    int32_t slots[TG_SLOT_CLASSES];
    bool first_micro_batch;
    int64_t trip; /* of a `for` */
} tg_frame;

typedef enum tg_instruction_kind {
    TG_INSTRUCTION_SEQUENCE,     /* children */
    TG_INSTRUCTION_COMPUTE,      /* set, with its exchanges */
    TG_INSTRUCTION_SEND,         /* tensor, channel */
    TG_INSTRUCTION_RECEIVE,      /* tensor, channel */
    TG_INSTRUCTION_READ_STREAM,  /* tensor, stream */
    TG_INSTRUCTION_WRITE_STREAM, /* tensor, stream */
    TG_INSTRUCTION_HOST_CALL,    /* function, context: on the calling thread, while every device is idle */
    TG_INSTRUCTION_REPEAT, /* children[0], as often as the integer `tensor` says, or `count` times without one
                            */
    TG_INSTRUCTION_IF,     /* children[0] when `tensor` is not zero, else children[1] */
    /* children[0]; then, while `tensor` is not zero in any of the process's replicas, children[1] and
       children[0]. What it touches and has not itself made is live throughout. */
    TG_INSTRUCTION_WHILE,
    TG_INSTRUCTION_CALL, /* children[0] under `frame`, after the previous call on `device` has finished */
    /* `count` trips through the children, which are compute instructions. Each runs in as many trips, from
     * the first, as its set has. Unlike a repeat it holds up no other device, and regions may move with the
     * trip. All that it touches is live throughout. */
    TG_INSTRUCTION_FOR,
    /* tensor, destination: from the large memory to the tiles, and back. Both go on beside what follows them.
     */
    TG_INSTRUCTION_LOAD,
    TG_INSTRUCTION_STORE,
    TG_INSTRUCTION_COLLECTIVE /* tensor, destination, channel of any route but the direct one */
} tg_instruction_kind;

typedef struct tg_instruction {
    tg_instruction_kind kind;
    const int32_t *children; /* earlier instructions */
    int32_t child_count;
    int32_t set, tensor, channel;
    int32_t destination;
    /* A stream is a host buffer of copies of the tensor. An instruction takes copy micro_batch * replicas +
     * replica, or with `whole_step` the first, which only replica 0 writes. A group's members all read that
     * copy, and one writes it. */
    int32_t stream;
    bool whole_step;
    tg_status (*function)(void *context, const tg_frame *frame);
    void *context;
    int64_t count;
    int32_t device;
    tg_frame frame;
    bool may_be_endless; /* a `while` that a request to stop may cut short */
    bool is_barrier;     /* it waits for all that comes before it, and so never runs after a fault */
} tg_instruction;

typedef struct tg_program {
    tg_heap heap;
    tg_target target;
    int32_t device_count, replica_count, stream_count;
    int32_t group_size; /* the members of a tensor-parallel group; at first 1 */
    TG_LIST(tg_tensor) tensors;
    TG_LIST(tg_compute_set) sets;
    TG_LIST(tg_channel) channels;
    TG_LIST(tg_instruction) instructions;
    int32_t root;
    bool has_entries; /* the root's children are entry points, which are run one at a time */
    /* TG_NONE, or compute sets that derive always-live tensors from ones that only the host changes. They run
     * before the root, when the host has written anything since they last ran. */
    int32_t setup;
} tg_program;

void tg_program_init(tg_program *program, const tg_target *target, int32_t device_count,
                     int32_t replica_count);
void tg_program_release(tg_program *program);
/* Copies the instruction's children. */
tg_status tg_program_add_instruction(tg_program *program, const tg_instruction *instruction,
                                     int32_t *out_instruction);
static inline bool tg_instruction_has_destination(const tg_instruction *instruction) {
    return instruction->kind == TG_INSTRUCTION_LOAD || instruction->kind == TG_INSTRUCTION_STORE ||
           instruction->kind == TG_INSTRUCTION_COLLECTIVE;
}
static inline bool tg_instruction_offloads(const tg_instruction *instruction) {
    return instruction->kind == TG_INSTRUCTION_LOAD || instruction->kind == TG_INSTRUCTION_STORE;
}
/* The device of a compute, channel, stream, load or store instruction; TG_NONE for the others. */
int32_t tg_instruction_device(const tg_program *program, const tg_instruction *instruction);
/* Calls `visit` for each tensor that a compute, channel, stream, `for` or `while` instruction touches, or
 * that steers a control instruction. */
typedef void (*tg_access_fn)(void *context, int32_t tensor, tg_access access);
void tg_instruction_accesses(const tg_program *program, const tg_instruction *instruction, tg_access_fn visit,
                             void *context);
/* The devices that take part in one of a channel's collectives. */
static inline int32_t tg_channel_peer_count(const tg_program *program, const tg_channel *channel) {
    return channel->axis == TG_AXIS_GROUP ? program->group_size : program->replica_count;
}
void tg_program_print(const tg_program *program, FILE *file);

static inline bool tg_operand_is_streamed(const tg_program *program, const tg_operand *operand) {
    return operand->tensor != TG_NONE && program->tensors.items[operand->tensor].is_offloaded;
}
/* What a set's vertices move to and from the large memory. */
int64_t tg_set_streamed_bytes(const tg_program *program, const tg_compute_set *set);
int64_t tg_set_vertex_count(const tg_compute_set *set);
static inline int64_t tg_set_trip_count(const tg_compute_set *set) {
    return set->trip_count ? set->trip_count : 1;
}
static inline int64_t tg_set_expected_runs(const tg_compute_set *set) {
    return set->expected_runs ? set->expected_runs : 1;
}
/* Of all the loops around it. */
static inline double tg_set_expected_trips(const tg_compute_set *set) {
    return (double)tg_set_trip_count(set) * (double)tg_set_expected_runs(set);
}
/* The group of a set's vertex; *vertex becomes its number within the group. */
static inline int32_t tg_set_group_of(const tg_compute_set *set, int64_t *vertex) {
    if (set->group_count == 1) return 0;
    int32_t group = (int32_t)*vertex;
    *vertex = 0;
    return group;
}

#endif
