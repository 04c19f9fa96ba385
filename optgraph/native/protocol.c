/* The books and the decisions of a step. protocol.h describes them. */

#include "protocol.h"

#include <math.h>
#include <string.h>

static Refusal blame(Protocol *protocol, Refusal refusal, int64_t culprit) {
  protocol->culprit = culprit;
  return refusal;
}

static double *setting_at(const Protocol *protocol, int64_t place) {
  return (double *)(protocol->memory + (uintptr_t)place);
}

Refusal protocol_between_steps(const Protocol *protocol) {
  return protocol->is_open ? REFUSED_PART_WAY : ACCEPTED;
}

/* Asks for a gradient to go into its tensor's sum. With 0, asks for nothing. */
static void plan_addition(Protocol *protocol, int64_t index, int64_t gradient) {
  Work *work = &protocol->work;
  work->to_add[index] = gradient;
  work->adds[index] = protocol->is_summed[index];
  if (gradient) work->has_additions = protocol->is_summed[index] = true;
}

/* Decides where each tensor's kernels read its gradient. The last micro-batch is left to them where
 * they can take it, which saves writing the sum and reading it again. */
static void plan_reading(Protocol *protocol, const int64_t *gradients) {
  Work *work = &protocol->work;
  work->has_additions = work->has_addends = false;
  for (int64_t index = 0; index < protocol->gradients; index++) {
    int64_t gradient = gradients ? gradients[index] : 0;
    bool reads_sum = protocol->is_summed[index] || gradient == SCATTERED;
    bool is_addend = reads_sum && gradient && gradient != SCATTERED && protocol->fuses_addends;
    plan_addition(protocol, index, reads_sum && !is_addend ? gradient : 0);
    work->addresses[index] = reads_sum ? protocol->sums[index] : gradient;
    work->addends[index] = is_addend ? gradient : 0;
    work->is_widened[index] = reads_sum && protocol->is_narrow[index];
    if (is_addend) work->has_addends = true;
  }
}

/* The kernels divide each gradient by this, and so a sum becomes the mean of its micro-batches. */
static void write_grad_scale(Protocol *protocol, bool has_last_batch) {
  int64_t batches = protocol->micro_batches + (has_last_batch ? 1 : 0);
  if (protocol->grad_scale)
    *protocol->grad_scale = protocol->loss_scale * (double)(batches ? batches : 1);
}

static Refusal check_last_gradients(Protocol *protocol, const int64_t *gradients) {
  if (!protocol->is_open) return REFUSED_NOT_BEGUN;
  if (!gradients || !protocol->stepped_count) return ACCEPTED;
  for (int64_t index = 0; index < protocol->gradients; index++)
    if (gradients[index] && protocol->has_stepped[index])
      return blame(protocol, REFUSED_STEPPED_TWICE, index);
  return ACCEPTED;
}

Refusal protocol_accumulate(Protocol *protocol, const int64_t *gradients) {
  if (protocol->is_open) return REFUSED_PART_WAY;
  if (protocol->is_evaluating) return REFUSED_EVAL_MODE;
  protocol->work.has_additions = false;
  for (int64_t index = 0; index < protocol->gradients; index++)
    plan_addition(protocol, index, gradients[index]);
  protocol->micro_batches++;
  return ACCEPTED;
}

Refusal protocol_begin(Protocol *protocol, StepOptions options) {
  if (protocol->stepped_count) return REFUSED_PART_WAY;
  if (protocol->is_evaluating) return REFUSED_EVAL_MODE;
  if (protocol->loss && !options.has_loss) return REFUSED_NO_LOSS;
  for (int64_t number = 0; number < protocol->agreement_count; number++) {
    Agreement pair = protocol->agreements[number];
    if (*setting_at(protocol, pair.first) != *setting_at(protocol, pair.second))
      return blame(protocol, REFUSED_GROUPS_DIFFER, number);
  }
  if (protocol->lr_factor) *protocol->lr_factor = options.lr_factor;
  if (protocol->loss) *protocol->loss = options.loss;
  protocol->loss_scale = options.loss_scale;
  protocol->is_open = true;
  protocol->has_early_scalars = false;
  return ACCEPTED;
}

Refusal protocol_apply(Protocol *protocol, const int64_t *gradients) {
  Refusal refusal = check_last_gradients(protocol, gradients);
  if (refusal) return refusal;
  Work *work = &protocol->work;
  plan_reading(protocol, gradients);
  write_grad_scale(protocol, true);
  memset(work->is_chosen, false, (size_t)protocol->tensors);
  for (int64_t index = 0; index < protocol->gradients; index++) {
    if (protocol->has_grad) protocol->has_grad[index] = true;
    if (!gradients[index]) continue;
    work->is_chosen[index] = protocol->has_stepped[index] = true;
    protocol->stepped_count++;
  }
  /* Unless the scalars need a tensor's own sums, the first part computes them for all. */
  work->has_scalars = protocol->has_reductions || !protocol->has_early_scalars;
  work->is_last = false;
  protocol->has_early_scalars = true;
  return ACCEPTED;
}

Refusal protocol_finish(Protocol *protocol, const int64_t *gradients) {
  Refusal refusal = check_last_gradients(protocol, gradients);
  if (refusal) return refusal;
  Work *work = &protocol->work;
  plan_reading(protocol, gradients);
  write_grad_scale(protocol, gradients || protocol->stepped_count);
  memset(work->is_chosen, true, (size_t)protocol->tensors);
  for (int64_t index = 0; index < protocol->gradients; index++) {
    bool has_stepped = protocol->has_stepped[index];
    if (protocol->has_grad) protocol->has_grad[index] = work->addresses[index] || has_stepped;
    work->is_chosen[index] = !has_stepped;
    protocol->is_summed[index] = false;
  }
  work->has_scalars = work->is_last = true;
  protocol->micro_batches = 0;
  return ACCEPTED;
}

void protocol_commit(Protocol *protocol) {
  if (protocol->stepped_count) memset(protocol->has_stepped, false, (size_t)protocol->gradients);
  protocol->stepped_count = 0;
  protocol->is_open = false;
}

static bool is_in_range(const Setting *setting, double value) {
  if (value == setting->initial) return true;
  return setting->low <= value && value <= setting->high &&
         (!setting->is_whole || value == floor(value));
}

/* The value that a setting will have once these changes are made. */
static double value_after(const Protocol *protocol, SettingRules rules, const Change *changes,
                          int64_t count, int64_t place) {
  if (place == NO_PLACE) return 0;
  for (int64_t number = count - 1; number >= 0; number--)
    if (rules.settings[changes[number].setting].place == place) return changes[number].value;
  return *setting_at(protocol, place);
}

Refusal protocol_change_settings(Protocol *protocol, SettingRules rules, const Change *changes,
                                 int64_t count) {
  if (protocol->is_open) return REFUSED_PART_WAY;
  for (int64_t number = 0; number < count; number++)
    if (!is_in_range(&rules.settings[changes[number].setting], changes[number].value))
      return blame(protocol, REFUSED_OUT_OF_RANGE, number);
  for (int64_t number = 0; number < rules.order_count; number++) {
    Order order = rules.orders[number];
    double first = value_after(protocol, rules, changes, count, order.first);
    double second = value_after(protocol, rules, changes, count, order.second);
    if (first + second + order.gap > value_after(protocol, rules, changes, count, order.limit))
      return blame(protocol, REFUSED_OUT_OF_ORDER, number);
  }
  for (int64_t number = 0; number < count; number++)
    *setting_at(protocol, rules.settings[changes[number].setting].place) = changes[number].value;
  return ACCEPTED;
}
