/* One model's optimizer step, made by `optgraph export`.
 *
 * Create a state, bind each tensor once, and then call optgraph_step after each backward pass.
 * Tensors and gradients are row-major, with any alignment. In the place of a sparse gradient, give the
 * address of an optgraph_rows.
 *
 * A function that returns int gives 0 for success. After any other result nothing has changed, and
 * optgraph_error says why. A state is for one thread at a time; several states are independent.
 *
@TENSORS@
 */

#ifndef OPTGRAPH_H
#define OPTGRAPH_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The parameters have the first indices, and the running states the rest. */
enum { OPTGRAPH_PARAMETERS = @PARAMETERS@, OPTGRAPH_TENSORS = @ALL@, OPTGRAPH_BUFFERS = @BUFFERS@ };

typedef struct optgraph_state optgraph_state;

typedef struct {
  int applied;      /* 0 if the step was skipped */
  double grad_norm; /* before the clip; NaN unless a clip, a skip or `norms` needs it */
  double lr;        /* of the group "default"; NaN without an optimizer */
} optgraph_report;

/* The gradient of a parameter that the manifest calls `sparse`. The i-th row of `values` is added to
 * the row `indices[i]`, and no other row steps. The indices may repeat, in any order. */
typedef struct {
  const int64_t *indices;
  const void *values;
  int64_t count;
} optgraph_rows;

/* One parameter's L2 norms. All are negative if it had no gradient, and the last two if it was
 * skipped. */
typedef struct {
  double grad;   /* before the clip */
  double update; /* of its change */
  double param;  /* of its new value */
} optgraph_norms;

/* A part of the state, under its name in the step's graph and in Python's records. */
typedef struct {
  const char *name;  /* in UTF-8 */
  const char *dtype; /* as safetensors writes it, such as "F32" */
  int64_t rank;
  const int64_t *shape;
  void *data;
  size_t bytes;
} optgraph_buffer;

/* `threads` is 0 for every core that the affinity and the container's quota allow. With 1, no thread
 * is started. Returns NULL if there is no memory, or if this is the wrong CPU. */
optgraph_state *optgraph_create(int threads);
void optgraph_destroy(optgraph_state *state);
/* The cause of the state's last error. For NULL, why optgraph_create would fail. */
const char *optgraph_error(const optgraph_state *state);

/* Of a parameter or a running state, by any of its tied names. -1 if there is none. */
int64_t optgraph_index(const char *name);
/* Steps update this memory in place. Bind it again if it moves. */
int optgraph_bind(optgraph_state *state, int64_t index, void *data, size_t bytes);

/* One step, which allocates nothing. `grads` has OPTGRAPH_PARAMETERS entries, and a NULL among them
 * means no gradient. Tied names have one entry, for the sum of their gradients. `grads` itself may be
 * NULL after optgraph_accumulate or optgraph_apply, or without an optimizer. `report` may be NULL. */
int optgraph_step(optgraph_state *state, const void *const *grads, optgraph_report *report);
/* Adds a micro-batch. The next step uses the mean of them all. The first call allocates the sums. */
int optgraph_accumulate(optgraph_state *state, const void *const *grads);
/* Steps one parameter now, so that its gradient can be freed. optgraph_step then ends the step, with
 * the bits of an ordinary one. Refused for a step with a global clip or skip. */
int optgraph_apply(optgraph_state *state, int64_t index, const void *grad);
/* Gives the next step a running state's statistics: one after another, for each replica. They are
 * not copied, so they must last until then. */
int optgraph_statistics(optgraph_state *state, int64_t index, const void *data, size_t bytes);
/* Of the last step. Refused unless the manifest has `norms: true`, and until that step has ended. */
int optgraph_get_norms(optgraph_state *state, int64_t index, optgraph_norms *norms);

/* Gives the weights of a schedule-free rule their average, to evaluate or to export. No step can be
 * taken until optgraph_train moves them back. Neither does anything in the mode that it asks for, or
 * for a rule with only one mode. The buffers hold the mode, so call optgraph_train after a load. */
int optgraph_eval(optgraph_state *state);
int optgraph_train(optgraph_state *state);

/* A hyperparameter, such as "lr" or "ema_decay". With a NULL group, set changes every group that has
 * the key, and get reads the last of them. "grad_scale" is what the loss was multiplied by, and
 * "lr_factor" replaces the schedule's factor unless it is negative. These last until they
 * are set again, but a rule that reads "loss" needs that before each step. */
int optgraph_set(optgraph_state *state, const char *key, const char *group, double value);
int optgraph_get(optgraph_state *state, const char *key, const char *group, double *value);

/* For each number below OPTGRAPH_BUFFERS. To save a run, write them all; to resume, read them all
 * back into `data`. They hold the settings that were changed too.
 * Refused until every tensor is bound, and part-way through a step. */
int optgraph_get_buffer(optgraph_state *state, int64_t number, optgraph_buffer *buffer);

#ifdef __cplusplus
}
#endif

#endif
