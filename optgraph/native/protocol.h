/* The protocol of a step, which Python and exported libraries both drive.
 *
 * It keeps a step's books and takes its decisions, but touches no tensor and knows no device. A
 * front gives it the addresses of gradients, gets `Work` back, and runs that where its tensors are.
 *
 *     a whole step:     accumulate*  begin  finish  commit
 *     a step in parts:  accumulate*  begin  apply*  finish  commit
 *
 * A tensor's scalars, such as its bias corrections, depend on no other tensor. So `apply` can have
 * them computed early, as if every tensor had a gradient, without writing the counters. `finish`
 * has them computed once more, for the tensors that did have one, and only its work advances the
 * counters. The result has the bits of a whole step.
 *
 * A call that returns a refusal has changed nothing. Each front words the refusals for its users.
 */

#pragma once

#include "runtime.h"

typedef enum {
  ACCEPTED = 0,
  REFUSED_PART_WAY,       /* a step has begun and not ended */
  REFUSED_NOT_BEGUN,      /* `apply` or `finish` came without `begin` */
  REFUSED_EVAL_MODE,      /* the weights are those to evaluate */
  REFUSED_STEPPED_TWICE,  /* the culprit is a tensor */
  REFUSED_NO_LOSS,        /* the rule reads the loss, and none was given */
  REFUSED_GROUPS_DIFFER,  /* the culprit is an `Agreement` */
  REFUSED_OUT_OF_RANGE,   /* the culprit is a `Change` */
  REFUSED_OUT_OF_ORDER,   /* the culprit is an `Order` */
} Refusal;

/* In the place of an address: a gradient that no kernel can read where it lies, such as a strided
 * one. The front is told to add it to the tensor's sum. */
enum { SCATTERED = -1 };

/* What a front is to run: first the additions, then the kernels. Every array has an entry for each
 * gradient, except `is_chosen`, which has one for each tensor. An address of 0 means none. */
typedef struct {
  bool has_additions;
  int64_t *to_add;    /* a gradient that must go into the tensor's sum */
  bool *adds;         /* whether it is added to that sum, or else starts it */

  bool has_addends;
  int64_t *addresses; /* what the kernels read: the gradient, or the sum */
  int64_t *addends;   /* a last micro-batch, which the kernels add to the sum as they read both */
  bool *is_widened;   /* whether they read a float32 sum of 16-bit gradients */
  bool *is_chosen;    /* whether the tensor's kernels run */
  bool has_scalars;   /* whether the kernels of the scalars run */
  bool is_last;       /* whether those write the counters */
} Work;

/* A setting is a float64 input of the graph. Its place is its offset from `Protocol.memory`. */
enum { NO_PLACE = -1 };

/* The values that a setting may take. Both bounds are included. */
typedef struct { int64_t place; double initial, low, high; int64_t is_whole; } Setting;
/* Two settings and `gap` must add up to at most `limit`. One with NO_PLACE counts as 0. */
typedef struct { int64_t first, second, limit; double gap; } Order;
/* Two groups' settings that must be equal, since their rule has one state for all its tensors. */
typedef struct { int64_t first, second; } Agreement;
/* A new value for the setting of this index. */
typedef struct { int64_t setting; double value; } Change;

typedef struct {
  const Setting *settings;
  const Order *orders;
  int64_t order_count;
} SettingRules;

/* The numbers that a host gives anew for each step. */
typedef struct {
  double loss_scale, lr_factor, loss;
  bool has_loss;
} StepOptions;

/* A front owns all the memory that this points to. It starts with zeros in the books. */
typedef struct {
  /* The tensors are the parameters and then the running states. The first ones take gradients. */
  int64_t tensors, gradients;
  const int64_t *sums;  /* the address of each gradient's sum, before that is first needed */
  const bool *is_narrow; /* whether the gradient has 16 bits, and so its sum is wider */
  bool has_reductions;  /* whether the scalars read sums over tensors, such as norms */
  bool fuses_addends;   /* whether the front's kernels can take addends */
  uintptr_t memory;
  const Agreement *agreements;
  int64_t agreement_count;
  /* The inputs of the graph that the protocol writes. Each is NULL if the graph lacks it. */
  bool *has_grad;
  double *grad_scale, *lr_factor, *loss;

  /* The books. */
  bool *is_summed, *has_stepped;
  int64_t micro_batches, stepped_count;
  bool is_open, has_early_scalars, is_evaluating;
  double loss_scale;

  /* The answers to the last call. */
  Work work;
  int64_t culprit;
} Protocol;

/* Adds a micro-batch to the sums. Its work has only additions. */
INTERNAL Refusal protocol_accumulate(Protocol *, const int64_t *gradients);
/* Opens a step. One that is open already is replaced, unless some tensor has stepped in it. */
INTERNAL Refusal protocol_begin(Protocol *, StepOptions);
/* Steps the tensors that these are the last gradients of, and no others. */
INTERNAL Refusal protocol_apply(Protocol *, const int64_t *gradients);
/* Steps all tensors that have not stepped, and uses up the sums. `gradients` are the last
 * micro-batch, or NULL if the sums hold them all. */
INTERNAL Refusal protocol_finish(Protocol *, const int64_t *gradients);
/* Closes the step, after the work of `finish` or in the place of it. */
INTERNAL void protocol_commit(Protocol *);

/* Refuses while a step is open. */
INTERNAL Refusal protocol_between_steps(const Protocol *);
/* Makes all of these changes, or none. */
INTERNAL Refusal protocol_change_settings(Protocol *, SettingRules, const Change *, int64_t count);
