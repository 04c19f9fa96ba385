/* The hook that autograd calls with each gradient of a step in backward.
 *
 * Python takes the first gradient of a backward, and then arms the hook. While it is armed, it puts
 * an ordinary gradient into the step's bucket itself, and steps a full bucket that an earlier step
 * has had too. It leaves all else to Python, before it has changed anything.
 * torch/backward/hooks.py makes it.
 */

#include "python_front.h"

#include <structmember.h>

typedef struct {
  PyObject_HEAD
  /* The constructor's arguments, which own the next fields. */
  PyObject *arguments;
  Torch torch;
  PyObject *in_python, *on_full, *current_backward, *count_users;
  /* The names of attributes: a tensor's, a storage's and a lock's. */
  PyObject *grad, *requires_grad, *is_sparse, *is_cpu, *numel, *storage, *class_name;
  PyObject *storage_id, *acquire, *release;
  /* The arguments of `arm`, or NULL. */
  PyObject *armed;
  long long elements;
} Collector;

/* The open step's books, which `_StepInProgress` in early_step.py describes. */
typedef struct {
  long long backward, limit;
  PyObject *indices, *placeholders, *waiting_ids, *taken, *bucket;
  PyObject *lock, *tensors, *replay, *launches, *guarded, *guarding_classes;
} Books;

static bool read_books(PyObject *tuple, Books *books) {
  PyObject *owner;
  return PyArg_ParseTuple(tuple, "LL(OOOOO)OO(OO)(OO)O", &books->backward, &books->limit,
                          &books->indices, &books->placeholders, &books->waiting_ids, &books->taken,
                          &books->bucket, &books->lock, &books->tensors, &books->replay,
                          &books->launches, &books->guarded, &books->guarding_classes, &owner);
}

/* The value of a new reference to an int, which is given up. It is -1 after an error. */
static long long as_number(PyObject *reference) {
  long long number = reference ? PyLong_AsLongLong(reference) : -1;
  Py_XDECREF(reference);
  return number;
}

/* The parameter's index, or NULL unless it is a plain tensor that has had no gradient yet. */
static PyObject *index_of(const Collector *self, const Books *books, PyObject *parameter) {
  PyObject *id = is_tensor(&self->torch, parameter) ? PyLong_FromVoidPtr(parameter) : NULL;
  if (!id) return NULL;
  bool is_waiting = PySet_Contains(books->waiting_ids, id);
  PyObject *index = is_waiting ? NULL : PyDict_GetItemWithError(books->indices, id);
  Py_DECREF(id);
  return index && PySet_Contains(books->taken, index) == 0 ? index : NULL;
}

static bool is_ordinary(const Collector *self, PyObject *gradient) {
  return is_tensor(&self->torch, gradient) &&
         is_object(PyObject_GetAttr(gradient, self->is_cpu), Py_True) &&
         is_object(PyObject_GetAttr(gradient, self->is_sparse), Py_False) &&
         is_object(PyObject_GetAttr(gradient, self->requires_grad), Py_False);
}

/* The opposite of `has_alias` in torch/private.py. */
static bool is_alone_in_storage(const Collector *self, PyObject *parameter) {
  PyObject *storage = PyObject_CallMethodObjArgs(parameter, self->storage, NULL);
  PyObject *id = storage ? PyObject_GetAttr(storage, self->storage_id) : NULL;
  bool is_alone = id && as_number(PyObject_CallFunctionObjArgs(self->count_users, id, NULL)) == 2;
  Py_XDECREF(id);
  Py_XDECREF(storage);
  return is_alone;
}

/* Moves the parameter's gradient into the bucket. False if it declines, and after an error. */
static bool take(Collector *self, const Books *books, PyObject *parameter) {
  if (as_number(PyObject_CallNoArgs(self->current_backward)) != books->backward) return false;
  PyObject *index = index_of(self, books, parameter);
  PyObject *placeholder = index ? PyDict_GetItemWithError(books->placeholders, index) : NULL;
  PyObject *gradient = placeholder ? PyObject_GetAttr(parameter, self->grad) : NULL;
  if (!gradient) return false;
  long long elements = -1;
  if (is_ordinary(self, gradient) && is_alone_in_storage(self, parameter))
    elements = as_number(PyObject_CallMethodObjArgs(parameter, self->numel, NULL));
  bool is_taken = elements >= 0 && PySet_Add(books->taken, index) == 0 &&
                  PyDict_SetItem(books->bucket, index, gradient) == 0 &&
                  PyObject_SetAttr(parameter, self->grad, placeholder) == 0;
  if (is_taken) self->elements += elements;
  Py_DECREF(gradient);
  return is_taken;
}

/* Does what `SteppedWeights.add` does, for the bucket's weights. */
static void guard_weights(const Collector *self, const Books *books) {
  PyObject *index, *gradient;
  for (Py_ssize_t position = 0; PyDict_Next(books->bucket, &position, &index, &gradient);) {
    PyObject *weight = PyList_GetItem(books->tensors, PyLong_AsSsize_t(index));
    PyObject *type = (PyObject *)Py_TYPE(weight), *entry = PyTuple_Pack(2, weight, type);
    PyObject *guarding = entry ? PyObject_GetItem(books->guarding_classes, type) : NULL;
    bool is_guarded = guarding && PyList_Append(books->guarded, entry) == 0 &&
                      PyObject_SetAttr(weight, self->class_name, guarding) == 0;
    Py_XDECREF(guarding);
    Py_XDECREF(entry);
    if (!is_guarded) return;
  }
}

/* Steps and empties the bucket. False if it declines. */
static bool step_bucket(Collector *self, const Books *books) {
  if (books->replay == Py_None ||
      !optgraph_apply_again(books->replay, books->launches, books->tensors, books->bucket))
    return false;
  if (!PyErr_Occurred()) {
    guard_weights(self, books);
    PyDict_Clear(books->bucket);
    self->elements = 0;
  }
  return true;
}

/* False if another thread has the lock. A GPU's hooks run on one, and it may empty the bucket. */
static bool try_lock(const Collector *self, const Books *books) {
  return is_object(PyObject_CallMethodObjArgs(books->lock, self->acquire, Py_False, NULL), Py_True);
}

/* It keeps an error that has been raised. */
static void unlock(const Collector *self, const Books *books) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  Py_XDECREF(PyObject_CallMethodObjArgs(books->lock, self->release, NULL));
  if (type) PyErr_Restore(type, error, traceback);
}

static PyObject *call(PyObject *object, PyObject *arguments, PyObject *keywords) {
  Collector *self = (Collector *)object;
  PyObject *parameter;
  if (!PyArg_UnpackTuple(arguments, "hook", 1, 1, &parameter)) return NULL;
  Books books;
  PyObject *armed = Py_XNewRef(self->armed);
  bool is_locked = armed && read_books(armed, &books) && try_lock(self, &books);
  bool is_taken = is_locked && take(self, &books, parameter);
  bool is_done = is_taken && (self->elements < books.limit || step_bucket(self, &books));
  if (is_locked) unlock(self, &books);
  Py_XDECREF(armed);
  if (PyErr_Occurred()) return NULL;
  if (is_done) Py_RETURN_NONE;
  return is_taken ? PyObject_CallNoArgs(self->on_full)
                  : PyObject_CallObject(self->in_python, arguments);
}

static PyObject *disarm(PyObject *object, PyObject *nothing) {
  Py_CLEAR(((Collector *)object)->armed);
  Py_RETURN_NONE;
}

static PyObject *arm(PyObject *object, PyObject *arguments) {
  Collector *self = (Collector *)object;
  PyObject *earlier = self->armed;
  self->armed = Py_NewRef(arguments);
  Py_XDECREF(earlier);
  Py_RETURN_NONE;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  PyObject *object = PyType_GenericAlloc(type, 0);
  if (!object) return NULL;
  Collector *self = (Collector *)object;
  self->arguments = Py_NewRef(arguments);
  if (!PyArg_ParseTuple(arguments, "O&(UUUUUUUUU)(OOU)OO", optgraph_read_torch, &self->torch,
                        &self->grad, &self->requires_grad, &self->is_sparse, &self->is_cpu,
                        &self->numel, &self->storage, &self->class_name, &self->acquire,
                        &self->release, &self->current_backward, &self->count_users,
                        &self->storage_id, &self->in_python, &self->on_full))
    Py_CLEAR(object);
  return object;
}

static void destroy(PyObject *object) {
  PyObject *type = (PyObject *)Py_TYPE(object);
  Py_XDECREF(((Collector *)object)->armed);
  Py_XDECREF(((Collector *)object)->arguments);
  PyObject_Free(object);
  Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"arm", arm, METH_VARARGS, NULL},
    {"disarm", disarm, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"elements", T_LONGLONG, offsetof(Collector, elements), 0, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create},      {Py_tp_dealloc, destroy}, {Py_tp_call, call},
    {Py_tp_methods, methods}, {Py_tp_members, members}, {0},
};

PyType_Spec optgraph_collector = {
    "optgraph.native.runtime.Collector", sizeof(Collector), 0, Py_TPFLAGS_DEFAULT, slots};
