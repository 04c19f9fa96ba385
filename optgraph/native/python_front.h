/* What the files of the Python front share. runtime.pyi describes what Python sees of them. */

#pragma once

#include <Python.h>
#include <dlpack/dlpack.h>

#include "protocol.h"

extern PyType_Spec optgraph_locator, optgraph_protocol, optgraph_watch, optgraph_replay,
    optgraph_collector;

/* Whether a new reference is to this object. It is given up, and after an error it is NULL. */
static inline bool is_object(PyObject *reference, PyObject *expected) {
  Py_XDECREF(reference);
  return reference == expected;
}

/* python.c */

/* Some tasks, and the threads for them. `Launch` in backends/cpu.py has the same fields. */
typedef struct {
  unsigned long long tasks, parallel;
  long long count;
  int threads, team;
} Launch;

/* Reads a tuple into a `Launch`, as a converter for the format "O&". */
int optgraph_read_launch(PyObject *tuple, void *launch);
/* Runs the tasks without the GIL. */
void optgraph_launch(const Launch *);

/* python_protocol.c */

Protocol *protocol_of(PyObject *protocol);

/* locator.c */

/* Some of torch's stable C functions. A getter returns 0 unless it fails. */
typedef struct {
  int32_t (*strided_layout)(void);
  int32_t (*layout)(void *handle, int32_t *), (*dtype)(void *handle, int32_t *);
  int32_t (*device_type)(void *handle, int32_t *);
  int32_t (*data)(void *handle, void **);
  int32_t (*rank)(void *handle, int64_t *);
  int32_t (*sizes)(void *handle, int64_t **), (*strides)(void *handle, int64_t **);
  int32_t (*storage_size)(void *handle, int64_t *), (*storage_offset)(void *handle, int64_t *);
} TensorFunctions;

/* How to read torch's tensors. An older torch has no `api`, and then `get` is empty too. */
typedef struct {
  PyObject *tensor_type, *parameter_type;
  const DLPackExchangeAPI *api;
  TensorFunctions get;
} Torch;

/* Reads `torch_access()` into a `Torch`, as a converter. The caller keeps that tuple alive. */
int optgraph_read_torch(PyObject *tuple, void *torch);
/* The address of a tensor that is as a locator's array of this index must be, or else 0. */
int64_t optgraph_locate(PyObject *locator, const Torch *, Py_ssize_t index, PyObject *tensor);

static inline bool is_tensor(const Torch *torch, PyObject *object) {
  PyObject *type = (PyObject *)Py_TYPE(object);
  return type == torch->tensor_type || type == torch->parameter_type;
}

/* torch_abi.py has checked that an at::Tensor follows the Python object's header. */
static inline void **handle_of(PyObject *tensor) { return (void **)(tensor + 1); }

/* Whether it is a plain tensor that is not sparse. torch is slow to refuse a sparse one's memory. */
static inline bool is_strided_tensor(const Torch *torch, PyObject *object) {
  int32_t layout;
  return torch->api && is_tensor(torch, object) && !torch->get.layout(handle_of(object), &layout) &&
         layout == torch->get.strided_layout();
}

/* After a backward pass each tensor costs several cache misses in a row, which can be started
 * early: those of its object, of its TensorImpl, and of the StorageImpl in the third word of that.
 * A prefetch is only a hint, so these addresses may be out of date. */
typedef struct { uintptr_t object, tensor, storage; } Prefetches;
enum { TENSORS_AHEAD = 6 };

static inline Prefetches prefetches_for(PyObject *tensor) {
  const uintptr_t *implementation = *handle_of(tensor);
  return (Prefetches){(uintptr_t)tensor, (uintptr_t)implementation, implementation[2]};
}

static inline void prefetch(Prefetches at) {
  __builtin_prefetch((void *)at.object);
  for (uintptr_t line = 0; line < 192; line += 64) __builtin_prefetch((void *)(at.tensor + line));
  for (uintptr_t line = 0; line < 128; line += 64) __builtin_prefetch((void *)(at.storage + line));
}

/* python_watch.c */

/* Whether `root` is as the watch has confirmed it. The list `held`, if any, gets its tensors.
 * It is false after an error too. */
bool optgraph_is_unchanged(PyObject *watch, PyObject *root, PyObject *held);

/* python_replay.c */

/* As `Replay.apply`, if `launches` has this bucket's by the tuple of its keys. */
bool optgraph_apply_again(PyObject *replay, PyObject *launches, PyObject *tensors, PyObject *bucket);
