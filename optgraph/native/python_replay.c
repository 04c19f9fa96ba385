/* Takes a PyTorch optimizer's step again, with new gradients, in one call. In backward, it does so
 * for the part of a step that some tensors are.
 *
 * It decides nothing but whether all is as it was. If not, it declines before it has changed
 * anything, and Python takes the step. torch/stepping/replay.py is its other half.
 */

#include "python_front.h"

#include <string.h>

/* The bytes of an array of int64. */
typedef struct { const int64_t *items; Py_ssize_t count; } Words;
/* The place of a group, the address of the step's input for its rate, and the bounds of a rate. */
typedef struct { int64_t place, input; double low, high; } Rate;

typedef struct {
  PyObject_HEAD
  /* The constructor's arguments, which own all that the other fields point to. */
  PyObject *arguments;
  Torch torch;
  PyObject *settings, *tensors, *protocol, *locator, *is_neg, *mark_written;
  /* The names of a tensor's attributes, and two keys of a group. */
  PyObject *grad, *requires_grad, *params, *lr;
  /* Places among the members: of the tensors that take gradients, and of those without state. */
  Words trained, idle;
  /* Addresses: of the words that take a gradient's, and of those that say if a part is early. */
  Words gradient_cells, cell_owners, early_cells;
  /* The locator of all the step's tensors, and the addresses that the tables have for them. */
  PyObject *tensor_locator;
  const int64_t *bound_addresses;
  /* The places among those of each weight and its state, and where each weight's start. */
  Words owned, owned_starts;
  /* For each tensor that steps by rows, the function that sums its gradient. Otherwise None. */
  PyObject *row_summers;
  const Rate *rates;
  Py_ssize_t rate_count;
  const bool *applied;
  StepOptions options;
  /* The address of each gradient of the present call. */
  int64_t *addresses;
} Replay;

/* What one call holds, so that it stays alive while the kernels let other threads run. */
typedef struct { PyObject *members, *held, *written; } Call;

/* NULL, and no error, unless the list has a plain tensor there. */
static PyObject *tensor_at(const Replay *self, PyObject *list, int64_t place) {
  PyObject *item = place < PyList_Size(list) ? PyList_GetItem(list, place) : NULL;
  return item && is_tensor(&self->torch, item) ? item : NULL;
}

/* A group's value for a key, or NULL. */
static PyObject *setting(PyObject *groups, Py_ssize_t place, PyObject *key) {
  PyObject *group = PyList_GetItem(groups, place);
  return group && PyDict_CheckExact(group) ? PyDict_GetItemWithError(group, key) : NULL;
}

/* Writes each group's rate into the step's inputs. One on or beyond a bound is left to Python. */
static bool send_rates(const Replay *self, PyObject *groups) {
  for (const Rate *rate = self->rates; rate < self->rates + self->rate_count; rate++) {
    PyObject *given = setting(groups, rate->place, self->lr);
    if (!given || !PyFloat_Check(given)) return false;
    double value = PyFloat_AsDouble(given), *input = (double *)rate->input;
    if (rate->low < value && value < rate->high) *input = value;
    else if (value != *input) return false;
  }
  return true;
}

/* Puts the groups' parameters in front of the buffers that `members` starts with. */
static bool list_members(const Replay *self, PyObject *groups, PyObject *members) {
  for (Py_ssize_t place = PyList_Size(groups) - 1; place >= 0; place--) {
    PyObject *parameters = setting(groups, place, self->params);
    if (!parameters || !PyList_CheckExact(parameters) || PyList_SetSlice(members, 0, 0, parameters))
      return false;
  }
  return true;
}

static bool are_idle_still(const Replay *self, PyObject *members) {
  for (Py_ssize_t n = 0; n < self->idle.count; n++) {
    PyObject *member = tensor_at(self, members, self->idle.items[n]);
    if (!member || !is_object(PyObject_GetAttr(member, self->requires_grad), Py_False) ||
        !is_object(PyObject_GetAttr(member, self->grad), Py_None))
      return false;
  }
  return true;
}

/* Enters the address of a table's summed rows. False if Python declines to sum this gradient. */
static bool locate_rows(const Replay *self, Py_ssize_t index, PyObject *summer, PyObject *gradient) {
  PyObject *address = PyObject_CallFunctionObjArgs(summer, gradient, NULL);
  self->addresses[index] = address ? PyLong_AsLongLong(address) : 0;
  Py_XDECREF(address);
  return self->addresses[index] > 0;
}

/* Enters a gradient's address. False unless the kernels can read it where it lies. */
static bool locate(const Replay *self, Py_ssize_t index, PyObject *gradient) {
  PyObject *summer = PyTuple_GetItem(self->row_summers, index);
  if (summer != Py_None) return summer && locate_rows(self, index, summer, gradient);
  int64_t address = optgraph_locate(self->locator, &self->torch, index, gradient);
  self->addresses[index] = address;
  /* DLPack does not show a lazy negation. */
  return address && is_object(PyObject_CallFunctionObjArgs(self->is_neg, gradient, NULL), Py_False);
}

/* Starts the cache misses of a tensor that is a few places further on in a list. */
static void prefetch_after(const Replay *self, PyObject *list, int64_t place) {
  PyObject *ahead = self->torch.api ? tensor_at(self, list, place + TENSORS_AHEAD) : NULL;
  if (ahead) prefetch(prefetches_for(ahead));
}

/* Fills `held` with each trained tensor's `.grad`. */
static bool hold_gradients(const Replay *self, const Call *call) {
  for (Py_ssize_t index = 0; index < self->trained.count; index++) {
    prefetch_after(self, call->members, self->trained.items[index]);
    PyObject *weight = tensor_at(self, call->members, self->trained.items[index]);
    PyObject *gradient = weight ? PyObject_GetAttr(weight, self->grad) : NULL;
    bool is_held = gradient && PyList_Append(call->held, gradient) == 0;
    Py_XDECREF(gradient);
    if (!is_held) return false;
  }
  return true;
}

/* Locates every gradient, and notes its tensor as written. There must be one. */
static bool locate_all(const Replay *self, const Call *call) {
  if (!hold_gradients(self, call)) return false;
  for (Py_ssize_t index = 0; index < self->trained.count; index++) {
    prefetch_after(self, call->held, index);
    PyObject *gradient = PyList_GetItem(call->held, index);
    PyObject *weight = PyList_GetItem(call->members, self->trained.items[index]);
    self->addresses[index] = 0;
    if (gradient == Py_None) continue;
    if (!locate(self, index, gradient) || PyList_Append(call->written, weight)) return false;
  }
  return PyList_Size(call->written) > 0;
}

static void run_work(const Replay *self, const Work *work, const Launch *launch) {
  for (Py_ssize_t n = 0; n < self->gradient_cells.count; n++)
    *(int64_t *)self->gradient_cells.items[n] = work->addresses[self->cell_owners.items[n]];
  for (Py_ssize_t n = 0; n < self->early_cells.count; n++)
    *(int64_t *)self->early_cells.items[n] = !work->is_last;
  optgraph_launch(launch);
}

static void mark_written(const Replay *self, PyObject *weights) {
  Py_XDECREF(PyObject_CallFunctionObjArgs(self->mark_written, weights, NULL));
}

/* The watch comes last, since no other thread can run between it and the kernels' start. */
static bool are_tensors_ready(const Replay *self, const Call *call, PyObject *states,
                              PyObject *shared) {
  if (!locate_all(self, call) || !are_idle_still(self, call->members)) return false;
  PyObject *homes = PyTuple_Pack(3, call->members, states, shared);
  bool is_unchanged = homes && optgraph_is_unchanged(self->tensors, homes, call->held);
  Py_XDECREF(homes);
  return is_unchanged;
}

static bool take_step(const Replay *self, const Call *call, const Launch *launch) {
  Protocol *protocol = protocol_of(self->protocol);
  if (protocol_begin(protocol, self->options)) return false;
  protocol_finish(protocol, self->addresses);
  protocol_commit(protocol);
  run_work(self, &protocol->work, launch);
  if (*self->applied) mark_written(self, call->written);
  return true;
}

static PyObject *step(PyObject *object, PyObject *arguments) {
  const Replay *self = (Replay *)object;
  PyObject *groups, *buffers, *states, *shared;
  int are_groups_checked;
  Launch launch;
  if (!PyArg_ParseTuple(arguments, "OpOOOO&", &groups, &are_groups_checked, &buffers, &states,
                        &shared, optgraph_read_launch, &launch))
    return NULL;
  if (protocol_of(self->protocol)->is_open || !PyList_CheckExact(groups)) Py_RETURN_FALSE;
  if (!are_groups_checked &&
      !(optgraph_is_unchanged(self->settings, groups, NULL) && send_rates(self, groups)))
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
  Call call = {PySequence_List(buffers), PyList_New(0), PyList_New(0)};
  bool has_stepped = call.members && call.held && call.written &&
                     list_members(self, groups, call.members) &&
                     are_tensors_ready(self, &call, states, shared) &&
                     take_step(self, &call, &launch);
  Py_XDECREF(call.members);
  Py_XDECREF(call.held);
  Py_XDECREF(call.written);
  return PyErr_Occurred() ? NULL : PyBool_FromLong(has_stepped);
}

/* Whether a weight and its state lie where the tables have them, and as they lay then. */
static bool is_in_place(const Replay *self, PyObject *tensors, Py_ssize_t index) {
  for (int64_t n = self->owned_starts.items[index]; n < self->owned_starts.items[index + 1]; n++) {
    int64_t place = self->owned.items[n];
    PyObject *tensor = tensor_at(self, tensors, place);
    if (!tensor || optgraph_locate(self->tensor_locator, &self->torch, place, tensor) !=
                       self->bound_addresses[place])
      return false;
  }
  return true;
}

/* Locates a part's gradients, which `bucket` has by their weights' places in `tensors`. */
static bool locate_part(const Replay *self, PyObject *tensors, PyObject *bucket, PyObject *written) {
  memset(self->addresses, 0, (size_t)self->trained.count * sizeof *self->addresses);
  PyObject *key, *gradient;
  for (Py_ssize_t position = 0; PyDict_Next(bucket, &position, &key, &gradient);) {
    Py_ssize_t index = PyLong_AsSsize_t(key);
    if (index < 0 || index >= self->trained.count) return false;
    PyObject *weight = tensor_at(self, tensors, index);
    if (!weight || !locate(self, index, gradient) || !is_in_place(self, tensors, index) ||
        PyList_Append(written, weight))
      return false;
  }
  return true;
}

static bool apply_part(const Replay *self, PyObject *tensors, PyObject *bucket,
                       const Launch *launch) {
  Protocol *protocol = protocol_of(self->protocol);
  PyObject *written = PyList_New(0);
  bool has_stepped = written && locate_part(self, tensors, bucket, written) &&
                     protocol_apply(protocol, self->addresses) == ACCEPTED;
  if (has_stepped) {
    run_work(self, &protocol->work, launch);
    mark_written(self, written);
  }
  Py_XDECREF(written);
  return has_stepped;
}

static PyObject *apply(PyObject *self, PyObject *arguments) {
  PyObject *tensors, *bucket;
  Launch launch;
  if (!PyArg_ParseTuple(arguments, "O!O!O&", &PyList_Type, &tensors, &PyDict_Type, &bucket,
                        optgraph_read_launch, &launch))
    return NULL;
  bool has_stepped = apply_part((Replay *)self, tensors, bucket, &launch);
  return PyErr_Occurred() ? NULL : PyBool_FromLong(has_stepped);
}

bool optgraph_apply_again(PyObject *replay, PyObject *launches, PyObject *tensors,
                          PyObject *bucket) {
  const Replay *self = (Replay *)replay;
  /* A step's first part computes the scalars too, and so has other tasks. */
  if (!protocol_of(self->protocol)->has_early_scalars) return false;
  PyObject *places = PySequence_Tuple(bucket);
  PyObject *known = places ? PyDict_GetItemWithError(launches, places) : NULL;
  Py_XDECREF(places);
  Launch launch;
  return known && optgraph_read_launch(known, &launch) && apply_part(self, tensors, bucket, &launch);
}

static int read_words(PyObject *bytes, void *target) {
  Words *words = target;
  if (PyBytes_AsStringAndSize(bytes, (char **)&words->items, &words->count)) return 0;
  words->count /= (Py_ssize_t)sizeof(int64_t);
  return 1;
}

/* Reads the constructor's arguments. False after an error. */
static bool describe(Replay *self, PyObject *arguments) {
  unsigned long long bound_addresses, applied;
  self->arguments = Py_NewRef(arguments);
  if (!PyArg_ParseTuple(arguments, "O&(UUUU)(OO)(OO)(O&O&)OO(O&O&O&)(OKO&O&)O!y#Kd",
                        optgraph_read_torch, &self->torch, &self->grad, &self->requires_grad,
                        &self->params, &self->lr, &self->is_neg, &self->mark_written,
                        &self->settings, &self->tensors, read_words, &self->trained, read_words,
                        &self->idle, &self->protocol, &self->locator, read_words,
                        &self->gradient_cells, read_words, &self->cell_owners, read_words,
                        &self->early_cells, &self->tensor_locator, &bound_addresses, read_words,
                        &self->owned, read_words, &self->owned_starts, &PyTuple_Type,
                        &self->row_summers, &self->rates, &self->rate_count,
                        &applied, &self->options.lr_factor))
    return false;
  self->rate_count /= (Py_ssize_t)sizeof(Rate);
  self->bound_addresses = (const int64_t *)bound_addresses;
  self->applied = (const bool *)applied;
  self->options.loss_scale = 1;
  /* Averaged buffers follow the trained tensors, and never have a gradient. */
  int64_t gradients = protocol_of(self->protocol)->gradients;
  if (self->trained.count > gradients) {
    PyErr_SetString(PyExc_ValueError, "there are more trained tensors than gradients");
    return false;
  }
  self->addresses = PyMem_Calloc((size_t)gradients, sizeof(int64_t));
  return self->addresses || PyErr_NoMemory();
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  PyObject *self = PyType_GenericAlloc(type, 0);
  if (self && !describe((Replay *)self, arguments)) Py_CLEAR(self);
  return self;
}

static void destroy(PyObject *object) {
  PyObject *type = (PyObject *)Py_TYPE(object);
  PyMem_Free(((Replay *)object)->addresses);
  Py_XDECREF(((Replay *)object)->arguments);
  PyObject_Free(object);
  Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"step", step, METH_VARARGS, NULL}, {"apply", apply, METH_VARARGS, NULL}, {0}};
static PyType_Slot slots[] = {
    {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

PyType_Spec optgraph_replay = {
    "optgraph.native.runtime.Replay", sizeof(Replay), 0, Py_TPFLAGS_DEFAULT, slots};
