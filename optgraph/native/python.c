/* The Python front: `optgraph.native.runtime`. runtime.pyi describes it. */

#include <Python.h>
#include <string.h>

#include "runtime.h"

extern PyType_Spec optgraph_locator;

static PyObject *run(PyObject *module, PyObject *arguments) {
  unsigned long long address, parallel = 0;
  long long count;
  int threads, team = 0;
  if (!PyArg_ParseTuple(arguments, "KLi|Ki", &address, &count, &threads, &parallel, &team))
    return NULL;
  const Task *tasks = (const Task *)address;
  Py_BEGIN_ALLOW_THREADS
  /* The whole team, or OpenMP would end its other threads and start them again. */
  if (!parallel || !optgraph_run_in_openmp(tasks, count, (Parallel *)parallel, team))
    optgraph_run(tasks, count, parallel && team < threads ? team : threads);
  Py_END_ALLOW_THREADS
  Py_RETURN_NONE;
}

static PyObject *cpu_feature(PyObject *module, PyObject *index) {
  size_t number = PyLong_AsSize_t(index);
  return PyErr_Occurred() ? NULL : Py_BuildValue("z", optgraph_cpu_feature(number));
}

static PyObject *cpu_name(PyObject *module, PyObject *unused) {
  char name[49];
  optgraph_cpu_name(name);
  return PyUnicode_DecodeASCII(name, (Py_ssize_t)strlen(name), "replace");
}

static PyMethodDef functions[] = {
    {"run", run, METH_VARARGS, NULL},
    {"cpu_feature", cpu_feature, METH_O, NULL},
    {"cpu_name", cpu_name, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "runtime", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit_runtime(void) {
  optgraph_watch_forks();
  PyObject *module = PyModule_Create(&definition);
  PyObject *locator = module ? PyType_FromSpec(&optgraph_locator) : NULL;
  if (!locator || PyModule_AddObjectRef(module, "Locator", locator)) Py_CLEAR(module);
  Py_XDECREF(locator);
  return module;
}
