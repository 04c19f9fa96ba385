/* The front for programs without Python. optgraph.h describes its calls. It checks their arguments,
 * asks the protocol what each has to run, and runs that from the tables in step.h.
 *
 * The runtime is included here, so that two libraries in one program share no symbol.
 */

#define _GNU_SOURCE
#define INTERNAL static __attribute__((unused))
#include "cpu.c"
#include "protocol.c"
#include "quota.c"
#include "rows.c"
#include "tasks.c"
#include "threads.c"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#pragma GCC visibility push(default)
#include "optgraph.h"
#pragma GCC visibility pop

#include "library_tables.h"
/* Each table ends in a row of zeros, since C has no empty array. */
#include "step.h"

enum { PARAMETERS = OPTGRAPH_PARAMETERS, TENSORS = OPTGRAPH_TENSORS, NO_TENSOR = -1 };
enum { GRADIENTS = HAS_GRAD < 0 ? 0 : PARAMETERS };
enum { PAGE = 4096, MOST_THREADS = 4096 };
/* `GatherRow` in format/summing.py. */
enum { TARGET, SOURCE, ADDS, GATHER_WORDS = 6 };
/* `SumRowsCall` in format/summing.py. */
typedef struct {
  const RowSum *sum;
  const char *values;
  const int64_t *bounds, *order;
  int64_t row_length, kept;
} SumRowsCall;
/* `CallRow` in format/plan.py. */
enum { CALL_SIZE, CALL_ROWS, CALL_ADDRESSES };

/* The kernel and the tensor of a task. */
typedef struct { int32_t kernel, owner; } Origin;
/* A row of the buffer "library/settings", which runtime/records/library_buffers.py describes. */
typedef struct { double id, value; } SavedChange;

struct optgraph_state {
  int threads;
  Kernel *const *kernels;
  void *allocated, *allocated_sums;
  char *memory;
  char *bound[TENSORS];
  bool has_loss, has_report, has_shown_average[OPTGRAPH_BUFFERS];

  /* The protocol, and the arrays that it points to. */
  Protocol protocol;
  int64_t sums[TENSORS], to_add[TENSORS], addresses[TENSORS], addends[TENSORS];
  bool is_narrow[TENSORS], is_summed[TENSORS], has_stepped[TENSORS];
  bool adds[TENSORS], is_widened[TENSORS], is_chosen[TENSORS];

  /* The changes that the settings have now. The buffer differs once the host has loaded it. */
  SavedChange saved_changes[MOST_CHANGES];

  /* The calls and the tasks of a whole step. */
  int64_t block[sizeof image / sizeof *image];
  Origin origins[TASKS];
  Task tasks[TASKS];

  /* Room for the work of one call, so that none allocates. */
  Task queue[TASKS > WHOLE_TENSOR_TASKS ? TASKS : WHOLE_TENSOR_TASKS];
  int64_t queued;
  int64_t given[TENSORS], gather_calls[TENSORS][GATHER_WORDS], sum_and_addend[TENSORS][2];
  const optgraph_rows *given_rows[TENSORS];
  int64_t row_order[INDICES_AT_A_TIME];
  int64_t mode_calls[sizeof mode_places / sizeof *mode_places];
  Change changes[SETTINGS + 1];
  int32_t loaded_places[TENSORS];
  char message[1400];
};
typedef optgraph_state State;

#define AT(type, place) ((type *)(state->memory + (place)))
#define AT_OR_NULL(type, place) ((place) < 0 ? NULL : AT(type, place))
#define TRY(call) do { if (call) return 1; } while (0)

/* Errors. A function that returns int gives 0, or 1 after it has written the message. */

__attribute__((format(printf, 2, 3))) static int fail(State *state, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(state->message, sizeof state->message, format, arguments);
  va_end(arguments);
  return 1;
}

static const char *name_of(int64_t index) { return strchr(buffers[index].name, '/') + 1; }

/* NULL for a tensor whose gradient is dense. */
static const Table *table_of(int64_t index) {
  return tensors[index].table < 0 ? NULL : &tables[tensors[index].table];
}

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* Turns the protocol's answer into an error. */
static int unless_refused(State *state, Refusal refusal) {
  int64_t culprit = state->protocol.culprit;
  switch (refusal) {
    case ACCEPTED: return 0;
    case REFUSED_PART_WAY: return fail(state, "a step is part-way; end it with optgraph_step");
    case REFUSED_NOT_BEGUN: return fail(state, "no step has begun");
    case REFUSED_EVAL_MODE:
      return fail(state, "cannot step in eval mode, where the weights are the average; call "
                         "optgraph_train first");
    case REFUSED_STEPPED_TWICE: return fail(state, "'%s' has stepped already", name_of(culprit));
    case REFUSED_NO_LOSS: return fail(state, "the step reads \"loss\"; set it for each step");
    case REFUSED_GROUPS_DIFFER: return fail(state, "%s", agreement_problems[culprit]);
    case REFUSED_OUT_OF_ORDER: return fail(state, "%s", order_problems[culprit]);
    case REFUSED_OUT_OF_RANGE: break;
  }
  Change change = state->changes[culprit];
  const SettingName *name = &setting_names[change.setting];
  return fail(state, "%s must be %s, got %.15g", name->key, name->range, change.value);
}

static int check_index(State *state, int64_t index, int64_t first, int64_t end, const char *what) {
  if (!state) return 1;
  if (first <= index && index < end) return 0;
  return fail(state, "%lld is not the index of a %s", (long long)index, what);
}

static int check_bound(State *state) {
  if (!state) return 1;
  for (int64_t index = 0; index < TENSORS; index++)
    if (!state->bound[index]) return fail(state, "'%s' is not bound", name_of(index));
  return 0;
}

static int check_between_steps(State *state) {
  return unless_refused(state, protocol_between_steps(&state->protocol));
}

/* Running tasks. */

/* Gives the kernels a new address for one tensor. `block` holds the arguments of all their calls,
 * `image` holds those as offsets, and a symbol's cells are the places of its own among them. */
static void relink(State *state, Symbol symbol, intptr_t address) {
  for (int32_t n = symbol.first; n < symbol.end; n++)
    state->block[cells[n]] = (int64_t)(image[cells[n]] + (uint64_t)address);
}

/* Forgets the workers of a parent process. A handler of pthread_atfork would outlive a library that
 * is unloaded, so this compares the ids of the processes instead. */
static void notice_fork(void) {
  static _Atomic pid_t last;
  pid_t now = getpid(), before = atomic_exchange(&last, now);
  if (before && before != now) forget_workers();
}

/* Queues a kernel's tasks over all the elements of a tensor. */
static void queue_tensor(State *state, int64_t index, int32_t kernel, const int64_t *call) {
  int64_t size = tensors[index].size;
  for (int64_t start = 0; start < size; start += WHOLE_TENSOR_CHUNK) {
    int64_t count = least(size - start, WHOLE_TENSOR_CHUNK);
    state->queue[state->queued++] =
        (Task){.function = state->kernels[kernel], .call = call, .start = start, .count = count};
  }
}

/* Queues a copy or an add of a whole tensor. */
static void queue_gather(State *state, int64_t index, int32_t kernel, intptr_t target,
                         intptr_t source, bool adds) {
  int64_t *call = state->gather_calls[index];
  call[TARGET] = target;
  call[SOURCE] = source;
  call[ADDS] = adds;
  queue_tensor(state, index, kernel, call);
}

static void run_queue(State *state) {
  int64_t count = state->queued;
  if (state->threads > 1) notice_fork();
  optgraph_run(state->queue, count, count < state->threads ? (int)count : state->threads);
  state->queued = 0;
}

/* Adds a sparse gradient to its table's sums. It takes a few indices at a time, so that a fixed room
 * serves any gradient. */
static void add_rows(State *state, const Table *table, const optgraph_rows *given, bool adds) {
  RowSum *sum = AT(RowSum, table->row_sum);
  int64_t *bounds = AT(int64_t, table->bounds);
  if (!adds) sum->count = 0;
  for (int64_t first = 0; first < given->count; first += INDICES_AT_A_TIME) {
    int64_t count = least(given->count - first, INDICES_AT_A_TIME);
    const char *values = (const char *)given->values + first * table->row_bytes;
    SumRowsCall call = {sum, values, bounds, state->row_order, table->row_length, sum->count};
    optgraph_group_rows(sum, given->indices + first, count, bounds, state->row_order);
    int64_t tasks = least(count * table->row_length / WHOLE_TENSOR_CHUNK + 1, TASKS);
    for (int64_t n = 0; n < tasks; n++) {
      int64_t start = sum->count * n / tasks, end = sum->count * (n + 1) / tasks;
      state->queue[state->queued++] = (Task){.function = state->kernels[table->sum_rows],
                                             .call = (const int64_t *)&call,
                                             .start = start,
                                             .count = end - start};
    }
    run_queue(state);
  }
}

/* Adds to the sums the gradients that the protocol's work names. */
static void run_additions(State *state) {
  const Work *work = &state->protocol.work;
  if (!work->has_additions) return;
  for (int64_t index = 0; index < GRADIENTS; index++)
    if (work->to_add[index] == SCATTERED)
      add_rows(state, table_of(index), state->given_rows[index], work->adds[index]);
  for (int64_t index = 0; index < GRADIENTS; index++)
    if (work->to_add[index] && !table_of(index))
      queue_gather(state, index, tensors[index].gather, state->sums[index], work->to_add[index],
                   work->adds[index]);
  run_queue(state);
}

/* Points a parameter's calls at its gradient, at its sum, or at the pair of a sum and an addend. */
static void link_gradient(State *state, int64_t index) {
  const Work *work = &state->protocol.work;
  int64_t *pair = state->sum_and_addend[index];
  pair[0] = work->addresses[index];
  pair[1] = work->addends[index];
  relink(state, tensors[index].given, work->addends[index] ? (intptr_t)pair : pair[0]);
}

/* A task's kernel, or the twin of it that reads what `link_gradient` has linked. */
static int32_t kernel_for(const Work *work, Origin origin) {
  if (origin.owner == NO_TENSOR) return origin.kernel;
  if (work->addends[origin.owner]) return twins[origin.kernel].summed;
  return work->is_widened[origin.owner] ? twins[origin.kernel].wide : origin.kernel;
}

/* Runs the work that the protocol's `apply` or `finish` chose, each phase after the last. */
static void run_work(State *state) {
  const Work *work = &state->protocol.work;
  run_additions(state);
  for (int64_t index = 0; index < GRADIENTS; index++)
    if (work->is_chosen[index]) link_gradient(state, index);
  relink(state, is_early_symbol, !work->is_last);

  /* A phase is known by how many tasks precede it: in the whole step, and among those queued. */
  int64_t phase_in_step = 0, phase_in_queue = 0;
  for (int64_t number = 0; number < TASKS; number++) {
    Origin origin = state->origins[number];
    bool is_chosen = origin.owner == NO_TENSOR ? work->has_scalars : work->is_chosen[origin.owner];
    if (!is_chosen) continue;
    Task task = state->tasks[number];
    if (task.after != phase_in_step) {
      phase_in_step = task.after;
      phase_in_queue = state->queued;
    }
    task.function = state->kernels[kernel_for(work, origin)];
    task.after = phase_in_queue;
    state->queue[state->queued++] = task;
  }
  run_queue(state);
}

/* Making a state. */

/* Returns zeros, on huge pages where the system has them. `allocated` gets the pointer to free. */
static char *allocate(void **allocated, int64_t bytes) {
  if (!(*allocated = calloc(1, (size_t)bytes + PAGE))) return NULL;
  char *start = (char *)*allocated + -(uintptr_t)*allocated % PAGE;
  advise_huge_pages(start, (size_t)bytes);
  return start;
}

static int available_cores(void) {
  int cores = cores_of_affinity();
  int64_t quota = optgraph_cpu_quota("/proc/self");
  return quota && quota < cores ? (int)quota : cores;
}

/* Spells out the runs of tasks. */
static void lay_out_tasks(State *state) {
  char *block = (char *)state->block;
  int64_t number = 0;
  for (const Run *run = runs; run->tasks; run++)
    for (int64_t n = 0; n < run->tasks; n++, number++) {
      state->origins[number] = (Origin){run->kernel, run->owner};
      state->tasks[number] = (Task){
          .after = run->after,
          .call = (int64_t *)(block + run->call),
          .start = run->start + n * run->start_step,
          .count = run->count,
          .result = (double *)(block + run->result + n * run->result_step),
          .zeros = AT(double, ZEROS),
      };
    }
}

static void set_up_tables(State *state) {
  for (int64_t index = 0; index < GRADIENTS; index++) {
    const Table *table = table_of(index);
    if (!table) continue;
    RowSum *sum = AT(RowSum, table->row_sum);
    *sum = (RowSum){0, AT(int64_t, table->listed), AT(char, table->sums), AT(int32_t, table->positions)};
    state->sums[index] = (intptr_t)sum;
  }
}

static void set_up_protocol(State *state) {
  for (int64_t index = 0; index < GRADIENTS; index++)
    state->is_narrow[index] = tensors[index].grad_bytes < tensors[index].size * (int64_t)sizeof(float);
  state->protocol = (Protocol){
      .tensors = TENSORS,
      .gradients = GRADIENTS,
      .sums = state->sums,
      .is_narrow = state->is_narrow,
      .has_reductions = HAS_REDUCTIONS,
      .fuses_addends = true,
      .memory = (uintptr_t)state->memory,
      .agreements = agreements,
      .agreement_count = AGREEMENTS,
      .has_grad = AT_OR_NULL(bool, HAS_GRAD),
      .grad_scale = AT_OR_NULL(double, GRAD_SCALE),
      .lr_factor = AT_OR_NULL(double, LR_FACTOR),
      .loss = AT_OR_NULL(double, LOSS),
      .is_summed = state->is_summed,
      .has_stepped = state->has_stepped,
      .work.to_add = state->to_add,
      .work.adds = state->adds,
      .work.addresses = state->addresses,
      .work.addends = state->addends,
      .work.is_widened = state->is_widened,
      .work.is_chosen = state->is_chosen,
  };
}

State *optgraph_create(int threads) {
  int variant = optgraph_first_that_runs(features, VARIANTS);
  if (variant < 0 || threads < 0 || threads > MOST_THREADS) return NULL;
  State *state = calloc(1, sizeof *state);
  if (!state || !(state->memory = allocate(&state->allocated, MEMORY_BYTES))) {
    free(state);
    return NULL;
  }
  state->kernels = kernels[variant];
  memcpy(state->block, image, sizeof image);
  relink(state, block_symbol, (intptr_t)state->block);
  for (const Link *x = links; x->symbol.end; x++) relink(state, x->symbol, (intptr_t)AT(char, x->place));
  for (int n = 0; n < SETTINGS; n++) *AT(double, settings[n].place) = settings[n].initial;
  memcpy(AT(char, TENSOR_IDS), tensor_ids, TENSORS * sizeof *tensor_ids);
  lay_out_tasks(state);
  set_up_tables(state);
  set_up_protocol(state);

  state->threads = threads ? threads : available_cores();
  if (state->threads > USEFUL_THREADS) state->threads = USEFUL_THREADS;
  notice_fork();
  state->threads = 1 + optgraph_start_workers(state->threads - 1);
  return state;
}

void optgraph_destroy(State *state) {
  if (!state) return;
  notice_fork();
  optgraph_end_workers(state->threads - 1);
  free(state->allocated);
  free(state->allocated_sums);
  free(state);
}

const char *optgraph_error(const State *state) {
  if (state) return state->message;
  if (optgraph_first_that_runs(features, VARIANTS) < 0) return WRONG_CPU;
  return "there is no state; optgraph_create needs memory, and from 0 to 4096 threads";
}

int64_t optgraph_index(const char *name) {
  for (const Name *x = names; name && x->name; x++)
    if (!strcmp(x->name, name)) return x->index;
  return -1;
}

/* The host's memory. */

static bool overlap(const void *a, int64_t a_bytes, const void *b, int64_t b_bytes) {
  uintptr_t x = (uintptr_t)a, y = (uintptr_t)b;
  return a_bytes && b_bytes && x < y + (uintptr_t)b_bytes && y < x + (uintptr_t)a_bytes;
}

int optgraph_bind(State *state, int64_t index, void *data, size_t bytes) {
  TRY(check_index(state, index, 0, TENSORS, "tensor"));
  const Tensor *tensor = &tensors[index];
  int64_t wanted = buffers[index].bytes;
  if (bytes != (size_t)wanted)
    return fail(state, "'%s' has %lld bytes, not %zu", name_of(index), (long long)wanted, bytes);
  if (!data && bytes) return fail(state, "the memory of '%s' is NULL", name_of(index));
  for (int64_t other = 0; other < TENSORS; other++)
    if (other != index && state->bound[other] &&
        overlap(data, wanted, state->bound[other], buffers[other].bytes))
      return fail(state, "'%s' and '%s' overlap in memory", name_of(index), name_of(other));
  if (overlap(data, wanted, state->memory, MEMORY_BYTES))
    return fail(state, "'%s' lies in the state's own memory", name_of(index));

  if (!state->bound[index] && tensor->master >= 0) {
    intptr_t master = (intptr_t)AT(char, tensor->master);
    queue_gather(state, index, tensor->widen, master, (intptr_t)data, false);
    run_queue(state);
  }
  state->bound[index] = data ? data : state->memory;
  relink(state, tensor->own, (intptr_t)state->bound[index]);
  return 0;
}

int optgraph_statistics(State *state, int64_t index, const void *data, size_t bytes) {
  TRY(check_index(state, index, PARAMETERS, TENSORS, "running state"));
  size_t each = (size_t)buffers[index].bytes;
  if (each ? bytes % each : bytes)
    return fail(state, "each statistic of '%s' has %zu bytes, and %zu are no whole number of them",
                name_of(index), each, bytes);
  if (!data && bytes) return fail(state, "the statistics of '%s' are NULL", name_of(index));
  relink(state, tensors[index].given, (intptr_t)data);
  relink(state, tensors[index].rows, each ? (intptr_t)(bytes / each) : 0);
  return 0;
}

static int check_rows(State *state, int64_t index, const optgraph_rows *given) {
  const Table *table = table_of(index);
  if (given->count < 0 || (given->count && (!given->indices || (!given->values && table->row_bytes))))
    return fail(state, "the optgraph_rows of '%s' has a negative count or a NULL", name_of(index));
  for (int64_t n = 0; n < given->count; n++)
    if (given->indices[n] < 0 || given->indices[n] >= table->rows)
      return fail(state, "the gradient of '%s' names the row %lld, but it has %lld rows",
                  name_of(index), (long long)given->indices[n], (long long)table->rows);
  return 0;
}

static int check_gradient(State *state, int64_t index, const void *grad) {
  if (!grad) return 0;
  if (table_of(index)) return check_rows(state, index, grad);
  if (HAS_GRAD < 0)
    return fail(state, "a gradient for '%s', but there is no optimizer", name_of(index));
  if (overlap(grad, tensors[index].grad_bytes, state->bound[index], buffers[index].bytes) ||
      overlap(grad, tensors[index].grad_bytes, state->memory, MEMORY_BYTES))
    return fail(state, "the gradient of '%s' lies in memory that the step writes", name_of(index));
  return 0;
}

/* Enters a checked gradient in `given`. A sparse one must go through its sum. */
static void note_gradient(State *state, int64_t index, const void *grad) {
  state->given_rows[index] = grad;
  state->given[index] = grad && table_of(index) ? SCATTERED : (intptr_t)grad;
}

/* Checks and notes a list of gradients, which may be NULL. */
static int take_gradients(State *state, const void *const *grads) {
  for (int64_t index = 0; grads && index < PARAMETERS; index++) {
    TRY(check_gradient(state, index, grads[index]));
    note_gradient(state, index, grads[index]);
  }
  return 0;
}

/* Resuming. A host loads a run by writing into the buffers, and the next call notices that. */

static Refusal change_settings(State *state, int64_t count) {
  SettingRules rules = {settings, orders, ORDERS};
  return protocol_change_settings(&state->protocol, rules, state->changes, count);
}

static bool is_known_setting_id(double id) {
  for (int n = 0; n < SETTINGS; n++)
    if ((double)setting_names[n].id == id) return true;
  return false;
}

/* A setting's value among the loaded changes, or else the manifest's. */
static double loaded_value(const SavedChange *loaded, int setting) {
  for (int row = 0; row < MOST_CHANGES; row++)
    if (loaded[row].id == (double)setting_names[setting].id) return loaded[row].value;
  return settings[setting].initial;
}

/* If the host has loaded other changes, they replace those that were made here. */
static int take_loaded_settings(State *state) {
  const SavedChange *loaded = AT(SavedChange, CHANGES);
  if (!memcmp(loaded, state->saved_changes, sizeof state->saved_changes)) return 0;
  bool are_known = true;
  for (int row = 0; row < MOST_CHANGES; row++)
    if (loaded[row].id != 0 && !is_known_setting_id(loaded[row].id)) are_known = false;
  int64_t count = 0;
  for (int n = 0; n < SETTINGS; n++)
    if (setting_names[n].id) state->changes[count++] = (Change){n, loaded_value(loaded, n)};

  Refusal refusal = are_known ? change_settings(state, count) : REFUSED_OUT_OF_RANGE;
  if (refusal == REFUSED_OUT_OF_ORDER)
    return fail(state, "with the loaded settings, %s", order_problems[state->protocol.culprit]);
  if (refusal)
    return fail(state, "the loaded run changed a setting that this step lacks or does not allow; "
                       "to go on without its changes, fill \"library/settings\" with zeros");
  memcpy(state->saved_changes, loaded, sizeof state->saved_changes);
  return 0;
}

/* The buffer "library/tensors" has the tensors' ids, which are negated in eval mode. */
static int64_t id_in_mode(int64_t index, bool is_evaluating) {
  return is_evaluating ? -tensor_ids[index] : tensor_ids[index];
}

static void note_mode(State *state, bool is_evaluating) {
  state->protocol.is_evaluating = is_evaluating;
  for (int64_t index = 0; index < TENSORS; index++)
    AT(int64_t, TENSOR_IDS)[index] = id_in_mode(index, is_evaluating);
}

/* Gives each tensor its own entries of the counters, which are at `loaded_places`. */
static void reorder_counters(State *state) {
  memcpy(AT(char, COUNTERS + COUNTER_BYTES), AT(char, COUNTERS), COUNTER_BYTES);
  for (const Vector *x = vectors; x->count; x++)
    for (int64_t n = 0; n < x->count; n++) {
      int64_t from = state->loaded_places[x->first + n] - x->first;
      memcpy(AT(char, x->place + 8 * n), AT(char, x->place + COUNTER_BYTES + 8 * from), 8);
    }
}

/* Takes the mode of a run that the host has loaded, and its counters in any order of tensors. */
static int take_loaded_tensors(State *state) {
  const int64_t *loaded = AT(int64_t, TENSOR_IDS);
  bool is_evaluating = HAS_MODES && loaded[0] < 0, is_in_order = true;
  for (int32_t index = 0; index < TENSORS; index++) {
    int64_t id = id_in_mode(index, is_evaluating);
    int32_t place = index;
    if (loaded[index] != id) {
      int32_t end = index < PARAMETERS ? PARAMETERS : TENSORS;
      for (place = index < PARAMETERS ? 0 : PARAMETERS; place < end && loaded[place] != id;) place++;
      if (place == end)
        return fail(state, "the loaded run cannot go on for '%s': it had other tensors or "
                           "optimizers, or Python saved it between micro-batches, or with 8-bit "
                           "moments that are not row-major", name_of(index));
      is_in_order = false;
    }
    state->loaded_places[index] = place;
  }
  if (!is_in_order) reorder_counters(state);
  if (!is_in_order || is_evaluating != state->protocol.is_evaluating) note_mode(state, is_evaluating);
  return 0;
}

static int take_loaded(State *state) {
  return take_loaded_settings(state) || take_loaded_tensors(state);
}

/* Stepping. */

static int allocate_sums(State *state) {
  char *sums = allocate(&state->allocated_sums, SUM_BYTES);
  if (!sums) return fail(state, "there is no memory for the sums of the gradients");
  for (int64_t index = 0; index < GRADIENTS; index++)
    if (!table_of(index)) state->sums[index] = (intptr_t)(sums + tensors[index].sum);
  return 0;
}

int optgraph_accumulate(State *state, const void *const *grads) {
  TRY(check_bound(state) || check_between_steps(state));
  if (!grads) return fail(state, "the list of gradients is NULL");
  TRY(take_gradients(state, grads) || take_loaded(state));
  if (!state->allocated_sums) TRY(allocate_sums(state));
  TRY(unless_refused(state, protocol_accumulate(&state->protocol, state->given)));
  run_additions(state);
  return 0;
}

/* A step begins with its first optgraph_apply, or else with optgraph_step. */
static int begin_unless_open(State *state) {
  if (state->protocol.is_open) return 0;
  TRY(take_loaded(state));
  StepOptions options = {
      .loss_scale = *AT(double, LOSS_SCALE),
      .lr_factor = LR_FACTOR < 0 ? 0 : *AT(double, LR_FACTOR),
      .loss = LOSS < 0 ? 0 : *AT(double, LOSS),
      .has_loss = state->has_loss,
  };
  return unless_refused(state, protocol_begin(&state->protocol, options));
}

int optgraph_apply(State *state, int64_t index, const void *grad) {
  TRY(check_index(state, index, 0, PARAMETERS, "parameter") || check_bound(state));
  if (*NOT_IN_PARTS) return fail(state, "%s", NOT_IN_PARTS);
  if (!grad) return fail(state, "the gradient of '%s' is NULL", name_of(index));
  TRY(check_gradient(state, index, grad) || begin_unless_open(state));
  memset(state->given, 0, sizeof state->given);
  note_gradient(state, index, grad);
  TRY(unless_refused(state, protocol_apply(&state->protocol, state->given)));
  run_work(state);
  return 0;
}

int optgraph_step(State *state, const void *const *grads, optgraph_report *report) {
  TRY(check_bound(state) || take_gradients(state, grads));
  Protocol *protocol = &state->protocol;
  if (!grads && HAS_GRAD >= 0 && !protocol->micro_batches && !protocol->is_open)
    return fail(state, "the list of gradients is NULL");
  TRY(begin_unless_open(state));
  TRY(unless_refused(state, protocol_finish(protocol, grads ? state->given : NULL)));
  run_work(state);
  protocol_commit(protocol);

  for (int64_t index = PARAMETERS; index < TENSORS; index++) optgraph_statistics(state, index, NULL, 0);
  state->has_loss = false;
  state->has_report = true;
  if (report)
    *report = (optgraph_report){*AT(bool, APPLIED), GRAD_NORM < 0 ? NAN : *AT(double, GRAD_NORM),
                                LR < 0 ? NAN : *AT(double, LR)};
  return 0;
}

int optgraph_get_norms(State *state, int64_t index, optgraph_norms *norms) {
  TRY(check_index(state, index, 0, PARAMETERS, "parameter") || check_between_steps(state));
  if (GRAD_NORMS < 0) return fail(state, "there are no norms; give the manifest `norms: true`");
  if (!state->has_report) return fail(state, "there are no norms before the first step");
  if (!norms) return fail(state, "the place for the norms is NULL");
  *norms = (optgraph_norms){AT(double, GRAD_NORMS)[index], AT(double, UPDATE_NORMS)[index],
                            AT(double, PARAM_NORMS)[index]};
  return 0;
}

/* The two modes of a schedule-free rule. */

static void queue_mode_change(State *state, const ModeChange *change, bool is_evaluating) {
  int64_t *call = state->mode_calls + change->first;
  call[CALL_SIZE] = tensors[change->tensor].size;
  call[CALL_ADDRESSES] = (intptr_t)state->bound[change->tensor];
  for (int32_t word = change->first + CALL_ADDRESSES + 1; word < change->end; word++)
    state->mode_calls[word] = (intptr_t)AT(char, mode_places[word]);
  queue_tensor(state, change->tensor, is_evaluating ? change->to_eval : change->to_train, call);
}

static int enter_mode(State *state, bool is_evaluating) {
  TRY(check_bound(state));
  if (!HAS_MODES) return 0;
  TRY(check_between_steps(state) || take_loaded(state));
  if (is_evaluating == state->protocol.is_evaluating) return 0;
  /* A weight that has never stepped is the same in both modes. */
  for (const ModeChange *change = mode_changes; change->end; change++)
    if (AT(int64_t, STEP_COUNTS)[change->tensor]) queue_mode_change(state, change, is_evaluating);
  run_queue(state);
  note_mode(state, is_evaluating);
  return 0;
}

int optgraph_eval(State *state) { return enter_mode(state, true); }
int optgraph_train(State *state) { return enter_mode(state, false); }

/* Settings and buffers. */

/* Whether a host's key and group name this setting. A NULL group names that of every group. */
static bool is_named(int setting, const char *key, const char *group) {
  const SettingName *name = &setting_names[setting];
  return !strcmp(name->key, key) && (!group || (name->group && !strcmp(name->group, group)));
}

/* Finds the last setting that a key and a group name. */
static int find_setting(State *state, const char *key, const char *group, int *found) {
  if (!state) return 1;
  for (*found = SETTINGS - 1; key && *found >= 0; --*found)
    if (is_named(*found, key, group)) return 0;
  return fail(state, "there is no setting '%s'%s%s", key ? key : "(NULL)",
              group ? " in the group " : "", group ? group : "");
}

/* Enters a change in the buffer "library/settings": in its own row, or else in the first free one.
 * The buffer has a row for every setting. */
static void save_change(State *state, double id, double value) {
  SavedChange *saved = state->saved_changes;
  int row = 0;
  while (row < MOST_CHANGES && saved[row].id != id) row++;
  if (row == MOST_CHANGES)
    for (row = 0; row < MOST_CHANGES - 1 && saved[row].id != 0;) row++;
  AT(SavedChange, CHANGES)[row] = saved[row] = (SavedChange){id, value};
}

int optgraph_set(State *state, const char *key, const char *group, double value) {
  int found;
  TRY(find_setting(state, key, group, &found));
  TRY(check_between_steps(state) || take_loaded_settings(state));
  int64_t count = 0;
  for (int n = 0; n < SETTINGS; n++)
    if (is_named(n, key, group)) state->changes[count++] = (Change){n, value};
  TRY(unless_refused(state, change_settings(state, count)));
  for (int64_t number = 0; number < count; number++) {
    int64_t id = setting_names[state->changes[number].setting].id;
    if (id) save_change(state, (double)id, value);
  }
  if (settings[found].place == LOSS) state->has_loss = true;
  return 0;
}

int optgraph_get(State *state, const char *key, const char *group, double *value) {
  int found;
  TRY(find_setting(state, key, group, &found));
  if (!state->protocol.is_open) TRY(take_loaded_settings(state));
  if (!value) return fail(state, "the place for the value is NULL");
  *value = *AT(double, settings[found].place);
  return 0;
}

int optgraph_get_buffer(State *state, int64_t number, optgraph_buffer *buffer) {
  TRY(check_index(state, number, 0, OPTGRAPH_BUFFERS, "buffer") || check_bound(state));
  TRY(check_between_steps(state));
  if (state->protocol.micro_batches)
    return fail(state, "micro-batches are waiting; call optgraph_step first");
  if (!buffer) return fail(state, "the place for the buffer is NULL");
  const Buffer *x = &buffers[number];
  void *data = x->place < 0 ? state->bound[number] : AT(char, x->place);
  /* Until its first update an average reads as the weights. It is filled only the first time,
   * since afterwards the host may have loaded it and not yet its counter. */
  if (x->averaged >= 0 && !state->has_shown_average[number]) {
    state->has_shown_average[number] = true;
    intptr_t weights = (intptr_t)state->bound[x->averaged];
    if (!*AT(int64_t, x->updates))
      queue_gather(state, x->averaged, x->start, (intptr_t)data, weights, false);
    run_queue(state);
  }
  *buffer = (optgraph_buffer){x->name, x->dtype, x->rank, shapes + x->shape, data, (size_t)x->bytes};
  return 0;
}
