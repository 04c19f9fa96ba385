/* Runs a table of tasks on several threads. It does no arithmetic: that is the kernels' work. */

#pragma once

#include <fenv.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Version 1 of the kernels' interface. A kernel's symbol starts with `optgraph_kernel_v1_`. */
typedef struct Task Task;
typedef void Kernel(const Task *);

/* One chunk of one call. `Task` in format/plan.py describes the same words to the compiler. */
struct Task {
  Kernel *function;
  int64_t after; /* how many tasks must have finished before this one starts */
  const int64_t *call;
  int64_t start, count;
  double *result;
  const double *zeros;
};

/* tasks.c */

typedef struct {
  const Task *tasks;
  int64_t count;
  fenv_t environment;
  _Alignas(128) _Atomic int64_t tickets;
  _Alignas(128) _Atomic int64_t finished;
} Job;

void optgraph_prepare(Job *, const Task *tasks, int64_t count);
/* Take tasks until none is left, in the floating-point mode of the thread that prepared the job.
 * Any number of threads may join, at any time. */
void optgraph_join(void *job);
void optgraph_wait(_Atomic int64_t *counter, int64_t target);

/* threads.c */

/* An OpenMP runtime's GOMP_parallel. */
typedef void Parallel(void (*)(void *), void *, unsigned threads, unsigned flags);

/* Call once, before any fork. */
void optgraph_watch_forks(void);
/* Run the tasks on this thread and on at most `threads - 1` of our own. */
void optgraph_run(const Task *tasks, int64_t count, int threads);
/* The same on a host's OpenMP team. False, with nothing run, in a forked child: it would hang. */
bool optgraph_run_in_openmp(const Task *tasks, int64_t count, Parallel *, int threads);

/* cpu.c */

/* By LLVM's name, the index-th extension that kernels may use and this CPU has, or NULL. */
const char *optgraph_cpu_feature(size_t index);
/* Empty where the CPU does not tell. */
void optgraph_cpu_name(char name[static 49]);
