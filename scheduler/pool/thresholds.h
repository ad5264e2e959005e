/* What is too small for the pool to share among its workers. The planner predicts by the same figures. */
#ifndef TG_SCHEDULER_POOL_THRESHOLDS_H
#define TG_SCHEDULER_POOL_THRESHOLDS_H

/* The least that a node is cut into, so one of less than two chunks stays whole. Claiming a chunk costs about
 * 10 ns, and handing one to another core about 500 ns. */
#define TG_CHUNK_SECONDS 1e-6
/* A graph is shared when its nodes take this much longer, in all, than scheduling each of them would. */
#define TG_WORTH_SHARING_SECONDS 4e-6

#endif
