/* What the operators that move elements share. */
#ifndef TG_GRAPH_OPS_MOVEMENT_H
#define TG_GRAPH_OPS_MOVEMENT_H

#include "graph/op.h"
#include "kernels/movement.h"

/* Rows are cut at multiples of the widest vector. */
enum { TG_ROW_GRANULE = 16 };

/* The dimension of x that `axis` names, counting from the end if it is negative. Fails the graph, in the
 * name of `what`, and returns -1 if there is none or the graph has failed before. */
int tg_resolve_axis(tg_graph *graph, const char *what, tg_value x, int64_t axis);

/* Whether values of the two types can meet in one tensor: they are the same, or both are reals. */
bool tg_dtypes_mix(tg_dtype a, tg_dtype b);
/* Whether NumPy's rule makes the one shape into the other. */
bool tg_broadcasts_to(const tg_shape *part, const tg_shape *whole);

/* A result of this shape that is made of x's elements. */
tg_signature tg_moved_signature(const tg_graph *graph, tg_value x, const tg_shape *shape);
/* The `infer` of such a node whose attributes are a tg_lattice, with that shape. */
int tg_lattice_infer(tg_graph *graph, const tg_node *node, tg_signature *out);

/* [the dimensions before `begin`, those up to `end`, the rest]. */
tg_shape tg_shape_around(const tg_shape *shape, int begin, int end);

/* Joins each dimension that the lattice takes whole to the one before it, if that has a step of 1, in the
 * lattice and in both shapes. */
void tg_lattice_join(tg_lattice *lattice, tg_shape *small, tg_shape *large);

/* Ends the rule of a kernel that takes any type, provided that all of its reals have the same. */
void tg_tiling_moves(tg_tiling *tiling, const tg_kernel *kernel);

/* The points of a block, and the rows that they form along the last axis. */
double tg_block_points(const tg_tiling *tiling, const int64_t *block);
double tg_block_rows(const tg_tiling *tiling, const int64_t *block);
/* A `measure` for a kernel that copies rows: each has a fixed cost, beside its bytes. */
void tg_measure_rows(const tg_tiling *tiling, const int64_t *block, tg_work *work);
/* One for a kernel of two axes, whose vectors lie along the second. */
void tg_measure_columns(const tg_tiling *tiling, const int64_t *block, tg_work *work);

#endif
