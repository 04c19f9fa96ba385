/* Notices that anything in nested dicts, lists and tuples differs from what it last saw.
 *
 * It spells the whole out as words: each container's type and length, each plain value, and each
 * tensor's identity, address and layout. It knows nothing of what they mean, and holds no tensor.
 * What it cannot spell out, such as an array or a subclass, always counts as changed.
 */

#include "python_front.h"

#include <string.h>
#include <structmember.h>

/* No optimizer nests deeper, and a container may hold itself. */
enum { MOST_LEVELS = 8 };

typedef struct { char *bytes; size_t size, room; } Buffer;

typedef struct {
  PyObject_HEAD
  /* The constructor's arguments, which own all that the next fields point to. */
  PyObject *arguments, *defaultdict, *counted_key, *free_key;
  Torch torch;
  /* The plain values whose addresses are among the words, so that no others can take those. */
  PyObject *kept;
  Buffer words, prefetches;
  bool is_whole, is_confirmed;
} Watch;

/* One pass, which notes the words or else compares them. Its functions return false to stop it. */
typedef struct {
  Watch *watch;
  bool is_noting;
  size_t words, tensors;
  PyObject *held;
} Pass;

static bool append(Buffer *buffer, const void *item, size_t size) {
  if (buffer->size + size > buffer->room) {
    size_t room = 2 * (buffer->size + size);
    char *bytes = PyMem_Realloc(buffer->bytes, room);
    if (!bytes) {
      PyErr_NoMemory();
      return false;
    }
    buffer->bytes = bytes;
    buffer->room = room;
  }
  memcpy(buffer->bytes + buffer->size, item, size);
  buffer->size += size;
  return true;
}

static inline bool see_words(Pass *pass, const int64_t *words, size_t count) {
  Buffer *known = &pass->watch->words;
  if (pass->is_noting) return append(known, words, count * sizeof *words);
  if (pass->words + count > known->size / sizeof *words) return false;
  const int64_t *noted = (const int64_t *)known->bytes + pass->words;
  int64_t differences = 0;
  for (size_t n = 0; n < count; n++) differences |= noted[n] ^ words[n];
  pass->words += count;
  return !differences;
}

static inline bool see_word(Pass *pass, int64_t word) { return see_words(pass, &word, 1); }

static bool see_identity(Pass *pass, const void *object) { return see_word(pass, (intptr_t)object); }

static bool see_immutable(Pass *pass, PyObject *value) {
  bool is_immutable = PyUnicode_CheckExact(value) || PyLong_CheckExact(value) ||
                      PyBool_Check(value) || value == Py_None;
  if (!is_immutable || !see_identity(pass, value)) return false;
  return !pass->is_noting || PyList_Append(pass->watch->kept, value) == 0;
}

/* By its bits, since a scheduler makes a new object even for the same rate. */
static bool see_float(Pass *pass, PyObject *value) {
  double number = PyFloat_AsDouble(value);
  int64_t bits;
  memcpy(&bits, &number, sizeof bits);
  return see_identity(pass, &PyFloat_Type) && see_word(pass, bits);
}

static bool look_ahead(Pass *pass, PyObject *tensor) {
  Buffer *known = &pass->watch->prefetches;
  if (pass->is_noting) {
    Prefetches own = prefetches_for(tensor);
    return append(known, &own, sizeof own);
  }
  size_t ahead = pass->tensors++ + TENSORS_AHEAD;
  if (ahead < known->size / sizeof(Prefetches)) prefetch(((Prefetches *)known->bytes)[ahead]);
  return true;
}

/* It does not ask DLPack, which takes twice as long, since it makes a new reference in C++. */
static bool see_tensor(Pass *pass, PyObject *tensor) {
  const TensorFunctions *get = &pass->watch->torch.get;
  if (!is_strided_tensor(&pass->watch->torch, tensor) || !look_ahead(pass, tensor)) return false;
  void *handle = handle_of(tensor), *data;
  int32_t dtype, device;
  int64_t rank, *sizes, *strides, bytes, offset;
  if (get->dtype(handle, &dtype) || get->device_type(handle, &device) || get->data(handle, &data) ||
      get->rank(handle, &rank) || get->sizes(handle, &sizes) || get->strides(handle, &strides) ||
      get->storage_size(handle, &bytes) || get->storage_offset(handle, &offset))
    return false;
  const int64_t words[] = {(intptr_t)tensor, (intptr_t)data, dtype, device, rank, bytes, offset};
  return see_words(pass, words, sizeof words / sizeof *words) &&
         see_words(pass, sizes, (size_t)rank) && see_words(pass, strides, (size_t)rank) &&
         (!pass->held || PyList_Append(pass->held, tensor) == 0);
}

static bool see(Pass *, PyObject *object, int level);

static bool see_container(Pass *pass, PyObject *container, Py_ssize_t length) {
  return see_identity(pass, Py_TYPE(container)) && see_word(pass, length);
}

static bool is_key(PyObject *key, PyObject *wanted) {
  return key == wanted ||
         (wanted && PyUnicode_CheckExact(key) && PyUnicode_Compare(key, wanted) == 0);
}

/* The two special keys count only in the dicts that the root itself holds. */
static bool see_entry(Pass *pass, PyObject *key, PyObject *value, int level) {
  const Watch *watch = pass->watch;
  if (!(is_tensor(&watch->torch, key) ? see_identity(pass, key) : see_immutable(pass, key)))
    return false;
  if (level == 1 && PyList_CheckExact(value) && is_key(key, watch->counted_key))
    return see_container(pass, value, PyList_Size(value));
  if (level == 1 && is_key(key, watch->free_key) && PyFloat_Check(value))
    return see_identity(pass, &PyFloat_Type);
  return see(pass, value, level + 1);
}

static bool see_dict(Pass *pass, PyObject *dict, int level) {
  if (!see_container(pass, dict, PyDict_Size(dict))) return false;
  PyObject *key, *value;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);)
    if (!see_entry(pass, key, value, level)) return false;
  return true;
}

static bool see_sequence(Pass *pass, PyObject *sequence, int level) {
  bool is_list = PyList_CheckExact(sequence);
  Py_ssize_t length = is_list ? PyList_Size(sequence) : PyTuple_Size(sequence);
  if (!see_container(pass, sequence, length)) return false;
  for (Py_ssize_t n = 0; n < length; n++) {
    PyObject *item = is_list ? PyList_GetItem(sequence, n) : PyTuple_GetItem(sequence, n);
    if (!item || !see(pass, item, level + 1)) return false;
  }
  return true;
}

static bool see(Pass *pass, PyObject *object, int level) {
  const Watch *watch = pass->watch;
  if (level > MOST_LEVELS) return false;
  if (is_tensor(&watch->torch, object)) return see_tensor(pass, object);
  if (PyDict_CheckExact(object) || (PyObject *)Py_TYPE(object) == watch->defaultdict)
    return see_dict(pass, object, level);
  if (PyList_CheckExact(object) || PyTuple_CheckExact(object))
    return see_sequence(pass, object, level);
  return PyFloat_Check(object) ? see_float(pass, object) : see_immutable(pass, object);
}

static bool is_as_noted(Watch *watch, PyObject *root, PyObject *held) {
  Pass pass = {.watch = watch, .held = held};
  return see(&pass, root, 0) && pass.words * sizeof(int64_t) == watch->words.size;
}

bool optgraph_is_unchanged(PyObject *watch, PyObject *root, PyObject *held) {
  return ((Watch *)watch)->is_confirmed && is_as_noted((Watch *)watch, root, held);
}

static PyObject *note(PyObject *object, PyObject *root) {
  Watch *self = (Watch *)object;
  self->is_whole = self->is_confirmed = false;
  self->words.size = self->prefetches.size = 0;
  if (PyList_SetSlice(self->kept, 0, PY_SSIZE_T_MAX, NULL)) return NULL;
  self->is_whole = see(&(Pass){.watch = self, .is_noting = true}, root, 0);
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *confirm(PyObject *object, PyObject *root) {
  Watch *self = (Watch *)object;
  self->is_confirmed = self->is_whole && is_as_noted(self, root, NULL);
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  PyObject *object = PyType_GenericAlloc(type, 0);
  if (!object) return NULL;
  Watch *self = (Watch *)object;
  self->arguments = Py_NewRef(arguments);
  if (!PyArg_ParseTuple(arguments, "O&O|UU", optgraph_read_torch, &self->torch, &self->defaultdict,
                        &self->counted_key, &self->free_key) ||
      !(self->kept = PyList_New(0)))
    Py_CLEAR(object);
  return object;
}

static void destroy(PyObject *object) {
  Watch *self = (Watch *)object;
  PyObject *type = (PyObject *)Py_TYPE(object);
  PyMem_Free(self->words.bytes);
  PyMem_Free(self->prefetches.bytes);
  Py_XDECREF(self->kept);
  Py_XDECREF(self->arguments);
  PyObject_Free(object);
  Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"note", note, METH_O, NULL},
    {"confirm", confirm, METH_O, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"is_confirmed", T_BOOL, offsetof(Watch, is_confirmed), 0, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create},
    {Py_tp_dealloc, destroy},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec optgraph_watch = {
    "optgraph.native.runtime.Watch", sizeof(Watch), 0, Py_TPFLAGS_DEFAULT, slots};
