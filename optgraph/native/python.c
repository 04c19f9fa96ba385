/* The Python front: `optgraph.native.runtime`. runtime.pyi describes it. */

#include <Python.h>
#include <string.h>

#include "protocol.h"

extern PyType_Spec optgraph_locator, optgraph_protocol;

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

static PyObject *cpu_quota(PyObject *module, PyObject *process) {
  const char *folder = PyBytes_AsString(process);
  return folder ? PyLong_FromLongLong(optgraph_cpu_quota(folder)) : NULL;
}

static PyMethodDef functions[] = {
    {"run", run, METH_VARARGS, NULL},
    {"cpu_feature", cpu_feature, METH_O, NULL},
    {"cpu_name", cpu_name, METH_NOARGS, NULL},
    {"cpu_quota", cpu_quota, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "runtime", .m_size = -1, .m_methods = functions};

/* Like Python's own functions, these two return a true value if they fail. */
static int add_type(PyObject *module, PyType_Spec *spec) {
  PyObject *type = PyType_FromSpec(spec);
  int has_failed = !type || PyModule_AddType(module, (PyTypeObject *)type);
  Py_XDECREF(type);
  return has_failed;
}

static int add_constants(PyObject *module) {
  return PyModule_AddIntMacro(module, SCATTERED) || PyModule_AddIntMacro(module, NO_PLACE) ||
         PyModule_AddIntMacro(module, REFUSED_PART_WAY) ||
         PyModule_AddIntMacro(module, REFUSED_NOT_BEGUN) ||
         PyModule_AddIntMacro(module, REFUSED_EVAL_MODE) ||
         PyModule_AddIntMacro(module, REFUSED_STEPPED_TWICE) ||
         PyModule_AddIntMacro(module, REFUSED_NO_LOSS) ||
         PyModule_AddIntMacro(module, REFUSED_GROUPS_DIFFER) ||
         PyModule_AddIntMacro(module, REFUSED_OUT_OF_RANGE) ||
         PyModule_AddIntMacro(module, REFUSED_OUT_OF_ORDER);
}

PyMODINIT_FUNC PyInit_runtime(void) {
  optgraph_watch_forks();
  PyObject *module = PyModule_Create(&definition);
  if (!module) return NULL;
  if (add_type(module, &optgraph_locator) || add_type(module, &optgraph_protocol) ||
      add_constants(module))
    Py_CLEAR(module);
  return module;
}
