/* protocol.h as the Python type `Protocol`. runtime.pyi describes its methods. */

#include "python_front.h"

#include <structmember.h>

typedef struct {
  PyObject_HEAD
  /* The constructor's keyword arguments, which own the memory that the protocol points to. */
  PyObject *arrays;
  Protocol protocol;
} PythonProtocol;

Protocol *protocol_of(PyObject *self) { return &((PythonProtocol *)self)->protocol; }

/* The memory of a dense array that the caller keeps alive. NULL for None, and after an error. */
static void *memory_of(PyObject *array, int64_t bytes) {
  Py_buffer view;
  if (array == Py_None || PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)) return NULL;
  void *memory = view.len == bytes ? view.buf : NULL;
  if (view.len != bytes)
    PyErr_Format(PyExc_ValueError, "expected %lld bytes, got %zd", (long long)bytes, view.len);
  PyBuffer_Release(&view);
  return memory;
}

/* The same for the keyword argument of this name. Does nothing after an earlier error. */
static void *named_memory(PyObject *arrays, const char *name, int64_t bytes) {
  if (PyErr_Occurred()) return NULL;
  PyObject *array = PyDict_GetItemString(arrays, name);
  return array ? memory_of(array, bytes) : PyErr_Format(PyExc_TypeError, "%s is missing", name);
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  long long tensors, count, agreements;
  int has_reductions;
  if (!PyArg_ParseTuple(arguments, "LLLp", &tensors, &count, &agreements, &has_reductions))
    return NULL;
  PyObject *self = PyType_GenericAlloc(type, 0);
  PyObject *arrays = self && keywords ? PyDict_Copy(keywords) : NULL;
  if (arrays) {
    const int64_t words = count * (int64_t)sizeof(int64_t);
    ((PythonProtocol *)self)->arrays = arrays;
    *protocol_of(self) = (Protocol){
        .tensors = tensors,
        .gradients = count,
        .sums = named_memory(arrays, "sums", words),
        .is_narrow = named_memory(arrays, "is_narrow", count),
        .has_reductions = has_reductions,
        .agreements = named_memory(arrays, "agreements", agreements * (int64_t)sizeof(Agreement)),
        .agreement_count = agreements,
        .has_grad = named_memory(arrays, "has_grad", count),
        .grad_scale = named_memory(arrays, "grad_scale", sizeof(double)),
        .lr_factor = named_memory(arrays, "lr_factor", sizeof(double)),
        .loss = named_memory(arrays, "loss", sizeof(double)),
        .is_summed = named_memory(arrays, "is_summed", count),
        .has_stepped = named_memory(arrays, "has_stepped", count),
        .work.to_add = named_memory(arrays, "to_add", words),
        .work.adds = named_memory(arrays, "adds", count),
        .work.addresses = named_memory(arrays, "addresses", words),
        .work.addends = named_memory(arrays, "addends", words),
        .work.is_widened = named_memory(arrays, "is_widened", count),
        .work.is_chosen = named_memory(arrays, "is_chosen", tensors),
    };
  } else if (!PyErr_Occurred()) {
    PyErr_SetString(PyExc_TypeError, "the arrays are missing");
  }
  if (PyErr_Occurred()) Py_CLEAR(self);
  return self;
}

static void destroy(PyObject *self) {
  PyObject *type = (PyObject *)Py_TYPE(self);
  Py_XDECREF(((PythonProtocol *)self)->arrays);
  PyObject_Free(self);
  Py_DECREF(type);
}

static const int64_t *addresses_in(PyObject *self, PyObject *gradients) {
  return memory_of(gradients, protocol_of(self)->gradients * (int64_t)sizeof(int64_t));
}

/* Calls a function of the protocol that needs an array of addresses. */
static PyObject *give(PyObject *self, PyObject *gradients,
                      Refusal function(Protocol *, const int64_t *)) {
  if (gradients == Py_None) return PyErr_Format(PyExc_TypeError, "expected addresses, got None");
  const int64_t *addresses = addresses_in(self, gradients);
  return PyErr_Occurred() ? NULL : PyLong_FromLong(function(protocol_of(self), addresses));
}

static PyObject *accumulate(PyObject *self, PyObject *gradients) {
  return give(self, gradients, protocol_accumulate);
}

static PyObject *apply(PyObject *self, PyObject *gradients) {
  return give(self, gradients, protocol_apply);
}

static PyObject *finish(PyObject *self, PyObject *gradients) {
  return give(self, gradients, protocol_finish);
}

static PyObject *commit(PyObject *self, PyObject *unused) {
  protocol_commit(protocol_of(self));
  Py_RETURN_NONE;
}

static StepOptions options_from(double loss_scale, double lr_factor, PyObject *loss) {
  bool has_loss = loss != Py_None;
  return (StepOptions){loss_scale, lr_factor, has_loss ? PyFloat_AsDouble(loss) : 0, has_loss};
}

static PyObject *begin(PyObject *self, PyObject *arguments) {
  double loss_scale, lr_factor;
  PyObject *loss;
  if (!PyArg_ParseTuple(arguments, "ddO", &loss_scale, &lr_factor, &loss)) return NULL;
  StepOptions options = options_from(loss_scale, lr_factor, loss);
  return PyErr_Occurred() ? NULL : PyLong_FromLong(protocol_begin(protocol_of(self), options));
}

static PyObject *whole_step(PyObject *self, PyObject *arguments) {
  double loss_scale, lr_factor;
  PyObject *gradients, *loss;
  if (!PyArg_ParseTuple(arguments, "OddO", &gradients, &loss_scale, &lr_factor, &loss)) return NULL;
  StepOptions options = options_from(loss_scale, lr_factor, loss);
  const int64_t *addresses = PyErr_Occurred() ? NULL : addresses_in(self, gradients);
  if (PyErr_Occurred()) return NULL;

  Protocol *protocol = protocol_of(self);
  Refusal refusal = protocol_begin(protocol, options);
  if (!refusal) refusal = protocol_finish(protocol, addresses);
  if (!refusal) protocol_commit(protocol);
  return PyLong_FromLong(refusal);
}

static PyObject *change_settings(PyObject *self, PyObject *arguments) {
  const char *settings, *orders, *change_bytes;
  Py_ssize_t settings_size, orders_size, changes_size;
  if (!PyArg_ParseTuple(arguments, "y#y#y#", &settings, &settings_size, &orders, &orders_size,
                        &change_bytes, &changes_size))
    return NULL;
  const Change *changes = (const Change *)change_bytes;
  int64_t count = changes_size / (Py_ssize_t)sizeof(Change);
  for (int64_t number = 0; number < count; number++)
    if ((uint64_t)changes[number].setting >= (size_t)settings_size / sizeof(Setting))
      return PyErr_Format(PyExc_IndexError, "there is no such setting");
  SettingRules rules = {(const Setting *)settings, (const Order *)orders,
                        orders_size / (Py_ssize_t)sizeof(Order)};
  return PyLong_FromLong(protocol_change_settings(protocol_of(self), rules, changes, count));
}

static PyMethodDef methods[] = {
    {"accumulate", accumulate, METH_O, NULL},
    {"begin", begin, METH_VARARGS, NULL},
    {"apply", apply, METH_O, NULL},
    {"finish", finish, METH_O, NULL},
    {"commit", commit, METH_NOARGS, NULL},
    {"whole_step", whole_step, METH_VARARGS, NULL},
    {"change_settings", change_settings, METH_VARARGS, NULL},
    {0},
};

#define FIELD(name) offsetof(PythonProtocol, protocol.name)

static PyMemberDef members[] = {
    {"fuses_addends", T_BOOL, FIELD(fuses_addends), 0, NULL},
    {"is_evaluating", T_BOOL, FIELD(is_evaluating), 0, NULL},
    {"micro_batches", T_LONGLONG, FIELD(micro_batches), 0, NULL},
    {"culprit", T_LONGLONG, FIELD(culprit), READONLY, NULL},
    {"has_early_scalars", T_BOOL, FIELD(has_early_scalars), READONLY, NULL},
    {"has_additions", T_BOOL, FIELD(work.has_additions), READONLY, NULL},
    {"has_addends", T_BOOL, FIELD(work.has_addends), READONLY, NULL},
    {"has_scalars", T_BOOL, FIELD(work.has_scalars), READONLY, NULL},
    {"is_last", T_BOOL, FIELD(work.is_last), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create},
    {Py_tp_dealloc, destroy},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec optgraph_protocol = {
    "optgraph.native.runtime.Protocol", sizeof(PythonProtocol), 0, Py_TPFLAGS_DEFAULT, slots};
