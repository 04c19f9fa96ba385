/* The Python front: `optgraph.native.runtime`. runtime.pyi describes it. */

#include "python_front.h"

#include <string.h>

#include "rows.h"

int optgraph_read_launch(PyObject *tuple, void *target) {
  Launch *launch = target;
  *launch = (Launch){0};
  return PyArg_ParseTuple(tuple, "KLi|Ki", &launch->tasks, &launch->count, &launch->threads,
                          &launch->parallel, &launch->team);
}

void optgraph_launch(const Launch *launch) {
  const Task *tasks = (const Task *)launch->tasks;
  Parallel *parallel = (Parallel *)launch->parallel;
  int threads = launch->threads, team = launch->team;
  Py_BEGIN_ALLOW_THREADS
  /* The whole team, or OpenMP would end its other threads and start them again. */
  if (!parallel || !optgraph_run_in_openmp(tasks, launch->count, parallel, team))
    optgraph_run(tasks, launch->count, team && team < threads ? team : threads);
  Py_END_ALLOW_THREADS
}

static PyObject *run(PyObject *module, PyObject *arguments) {
  Launch launch;
  if (!optgraph_read_launch(arguments, &launch)) return NULL;
  optgraph_launch(&launch);
  Py_RETURN_NONE;
}

static PyObject *group_rows(PyObject *module, PyObject *arguments) {
  unsigned long long rows, positions, indices, bounds, order;
  long long listed, count;
  if (!PyArg_ParseTuple(arguments, "LKKKLKK", &listed, &rows, &positions, &indices, &count, &bounds,
                        &order))
    return NULL;
  RowSum sum = {.count = listed, .rows = (int64_t *)rows, .positions = (int32_t *)positions};
  Py_BEGIN_ALLOW_THREADS
  optgraph_group_rows(&sum, (const int64_t *)indices, count, (int64_t *)bounds, (int64_t *)order);
  Py_END_ALLOW_THREADS
  return PyLong_FromLongLong(sum.count);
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
    {"group_rows", group_rows, METH_VARARGS, NULL},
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
      add_type(module, &optgraph_watch) || add_type(module, &optgraph_replay) ||
      add_type(module, &optgraph_collector) || add_constants(module))
    Py_CLEAR(module);
  return module;
}
