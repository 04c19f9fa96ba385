/* Finds the addresses of the arrays of a dict or a list, where they are exactly as expected.
 * runtime/arrays/locator.py gives the reasons, and runtime.pyi the interface.
 */

#include "python_front.h"

#include <numpy/ndarraytypes.h>
#include <string.h>

typedef struct { int64_t size, stride; } Axis;
typedef struct { int64_t start, end; } Span;

/* What one array must be like. */
typedef struct {
  PyObject *key, *dtype;
  /* With a device_type of 0, no array is accepted. */
  int type_code, item_size, device_type, device_id;
  long long bytes;
  const Axis *axes;
  Py_ssize_t rank;
} Expected;

typedef struct {
  PyObject_HEAD
  /* The constructor's arguments, which own all that the other fields point to. */
  PyObject *arguments, *numpy_type;
  Expected *expected;
  Py_ssize_t count;
  PyArrayObject *forbidden, *addresses;
} Locator;

/* Whether an array has the wanted shape and strides.
 * Strides count in bytes when `unit` is the item size, and in items when it is 1. */
static bool has_layout(const Expected *wanted, int rank, const void *shape, const void *strides,
                       int64_t unit) {
  const int64_t *sizes = shape, *steps = strides;
  if (rank != wanted->rank || (rank && !steps)) return false;
  for (int n = 0; n < rank; n++) {
    Axis axis = wanted->axes[n];
    if (sizes[n] != axis.size || (axis.size != 1 && steps[n] != axis.stride * unit)) return false;
  }
  return true;
}

/* The address of a NumPy array's data, or 0 unless the array is as expected. */
static int64_t from_numpy(const Expected *wanted, PyArrayObject *array) {
  bool fits = (PyObject *)PyArray_DESCR(array) == wanted->dtype &&
              has_layout(wanted, PyArray_NDIM(array), PyArray_DIMS(array), PyArray_STRIDES(array),
                         wanted->item_size);
  return fits ? (intptr_t)PyArray_DATA(array) : 0;
}

int optgraph_read_torch(PyObject *tuple, void *target) {
  Torch *torch = target;
  PyObject *capsule = NULL;
  const char *functions = NULL;
  Py_ssize_t size = 0;
  *torch = (Torch){0};
  if (!PyArg_ParseTuple(tuple, "|OOOy#", &torch->tensor_type, &torch->parameter_type, &capsule,
                        &functions, &size))
    return 0;
  if (size != sizeof torch->get) return 1;
  const DLPackExchangeAPI *api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  if (!api) return 0;
  if (api->header.version.major == DLPACK_MAJOR_VERSION && api->dltensor_from_py_object_no_sync)
    torch->api = api;
  memcpy(&torch->get, functions, sizeof torch->get);
  return 1;
}

/* The address of a tensor's data, or 0 unless the tensor is as expected. */
static int64_t from_torch(const Expected *wanted, const Torch *torch, PyObject *tensor) {
  DLTensor x;
  if (!is_strided_tensor(torch, tensor)) return 0;
  if (torch->api->dltensor_from_py_object_no_sync(tensor, &x)) {
    PyErr_Clear();
    return 0;
  }
  if (x.dtype.code != wanted->type_code || x.dtype.bits != 8 * wanted->item_size ||
      x.dtype.lanes != 1 || (int)x.device.device_type != wanted->device_type ||
      x.device.device_id != wanted->device_id || !has_layout(wanted, x.ndim, x.shape, x.strides, 1))
    return 0;
  /* A storage that was freed can return smaller at the same address, which DLPack does not tell. */
  int64_t size = -1, offset = 0;
  torch->get.storage_size(handle_of(tensor), &size);
  torch->get.storage_offset(handle_of(tensor), &offset);
  bool has_room = offset * wanted->item_size + wanted->bytes <= size;
  return has_room ? (intptr_t)x.data + (int64_t)x.byte_offset : 0;
}

/* The same for a torch without the C functions. */
static int64_t from_python(PyObject *ask_python, Py_ssize_t index, PyObject *tensor) {
  PyObject *answer = PyObject_CallFunction(ask_python, "nO", index, tensor);
  int64_t address = answer ? PyLong_AsLongLong(answer) : 0;
  Py_XDECREF(answer);
  return address;
}

/* Whether some of these bytes lie in one of the sorted spans in which no array may. */
static bool is_forbidden(const Locator *self, int64_t start, int64_t end) {
  const Span *spans = PyArray_DATA(self->forbidden);
  for (npy_intp low = 0, high = PyArray_DIM(self->forbidden, 0); low < high;) {
    npy_intp middle = (low + high) / 2;
    if (spans[middle].end <= start) low = middle + 1;
    else if (spans[middle].start >= end) high = middle;
    else return true;
  }
  return false;
}

int64_t optgraph_locate(PyObject *locator, const Torch *torch, Py_ssize_t index, PyObject *tensor) {
  const Locator *self = (Locator *)locator;
  const Expected *wanted = &self->expected[index];
  int64_t address = from_torch(wanted, torch, tensor);
  return is_forbidden(self, address, address + wanted->bytes) ? 0 : address;
}

static PyObject *locate(PyObject *object, PyObject *arguments) {
  const Locator *self = (Locator *)object;
  PyObject *arrays, *ask_python;
  Torch torch;
  if (!PyArg_ParseTuple(arguments, "OO&O", &arrays, optgraph_read_torch, &torch, &ask_python))
    return NULL;

  bool is_list = PyList_Check(arrays);
  int64_t *addresses = PyArray_DATA(self->addresses);
  Py_ssize_t tensors = 0, settled = 0;
  for (Py_ssize_t index = 0; index < self->count; index++) {
    const Expected *wanted = &self->expected[index];
    if (is_list && torch.api && index + 4 < PyList_Size(arrays)) {
      PyObject *ahead = PyList_GetItem(arrays, index + 4);
      if (is_tensor(&torch, ahead)) prefetch(prefetches_for(ahead));
    }
    PyObject *array =
        is_list ? PyList_GetItem(arrays, index) : PyDict_GetItemWithError(arrays, wanted->key);
    bool is_torch = array && is_tensor(&torch, array), is_none = array == Py_None;
    int64_t address = 0;
    if (is_torch && torch.api) address = from_torch(wanted, &torch, array);
    else if (is_torch && wanted->device_type) address = from_python(ask_python, index, array);
    else if (array && (PyObject *)Py_TYPE(array) == self->numpy_type &&
             wanted->device_type == kDLCPU)
      address = from_numpy(wanted, (PyArrayObject *)array);
    if (address <= 0 && PyErr_Occurred()) return NULL;
    if (address && is_forbidden(self, address, address + wanted->bytes)) address = 0;
    addresses[index] = address;
    tensors += address && is_torch;
    settled += address || is_none;
  }
  return Py_BuildValue("nn", tensors, settled);
}

/* Reads the constructor's arguments. Returns -1 after an error. */
static int describe(Locator *self, PyObject *arguments) {
  PyObject *rows;
  if (!PyArg_ParseTuple(arguments, "O!OOO", &PyTuple_Type, &rows, &self->numpy_type,
                        &self->forbidden, &self->addresses))
    return -1;
  self->arguments = Py_NewRef(arguments);
  self->count = PyTuple_Size(rows);
  if (!(self->expected = PyMem_Calloc((size_t)self->count, sizeof(Expected)))) {
    PyErr_NoMemory();
    return -1;
  }
  for (Py_ssize_t index = 0; index < self->count; index++) {
    Expected *x = &self->expected[index];
    if (!PyArg_ParseTuple(PyTuple_GetItem(rows, index), "OOii(ii)Ly#", &x->key, &x->dtype,
                          &x->type_code, &x->item_size, &x->device_type, &x->device_id,
                          &x->bytes, &x->axes, &x->rank))
      return -1;
    x->rank /= (Py_ssize_t)sizeof(Axis);
  }
  return 0;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  PyObject *self = PyType_GenericAlloc(type, 0);
  if (self && describe((Locator *)self, arguments)) Py_CLEAR(self);
  return self;
}

static void destroy(PyObject *object) {
  PyObject *type = (PyObject *)Py_TYPE(object);
  PyMem_Free(((Locator *)object)->expected);
  Py_XDECREF(((Locator *)object)->arguments);
  PyObject_Free(object);
  Py_DECREF(type);
}

static PyMethodDef methods[] = {{"locate", locate, METH_VARARGS, NULL}, {0}};
static PyType_Slot slots[] = {
    {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};

PyType_Spec optgraph_locator = {
    "optgraph.native.runtime.Locator", sizeof(Locator), 0, Py_TPFLAGS_DEFAULT, slots};
