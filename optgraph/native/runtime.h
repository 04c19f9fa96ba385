/* Runs a table of tasks on several threads. It does no arithmetic: that is the kernels' work. */

#pragma once

#include <fenv.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* An exported library makes the runtime's functions static. */
#ifndef INTERNAL
#define INTERNAL
#endif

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

/* Tasks that are being run: how many have been taken, and how many have finished. */
typedef struct {
  const Task *tasks;
  int64_t count;
  fenv_t environment;
  _Alignas(128) _Atomic int64_t tickets;
  _Alignas(128) _Atomic int64_t finished;
} Job;

INTERNAL void optgraph_prepare(Job *, const Task *tasks, int64_t count);
/* Take tasks until none is left, in the floating-point mode of the thread that prepared the job.
 * Any number of threads may join, at any time. */
INTERNAL void optgraph_join(void *job);
/* Spin, and after a while yield, until the counter has reached the target. */
INTERNAL void optgraph_wait(_Atomic int64_t *counter, int64_t target);

/* threads.c */

/* An OpenMP runtime's GOMP_parallel. */
typedef void Parallel(void (*)(void *), void *, unsigned threads, unsigned flags);

/* Call once, before any fork. */
INTERNAL void optgraph_watch_forks(void);
/* Start idle workers now, and not when they are first needed. Returns how many it could. */
INTERNAL int optgraph_start_workers(int count);
INTERNAL void optgraph_end_workers(int count);
/* Run the tasks on this thread and on at most `threads - 1` of our own. */
INTERNAL void optgraph_run(const Task *tasks, int64_t count, int threads);
/* The same on a host's OpenMP team. False, with nothing run, in a forked child: it would hang. */
INTERNAL bool optgraph_run_in_openmp(const Task *tasks, int64_t count, Parallel *, int threads);

/* cpu.c */

/* By LLVM's name, the index-th extension that kernels may use and this CPU has, or NULL. */
INTERNAL const char *optgraph_cpu_feature(size_t index);
/* Of lists of such names between spaces, the first that this CPU has all of, or -1. */
INTERNAL int optgraph_first_that_runs(const char *const *lists, int count);
/* The CPU's brand, which is empty where the CPU does not tell. */
INTERNAL void optgraph_cpu_name(char name[static 49]);

/* quota.c */

/* The CPU quota of a process's container, in cores and rounded up, or 0 if it has none. `process` is
 * its folder, such as /proc/self. */
INTERNAL int64_t optgraph_cpu_quota(const char *process);
