/* All that the runtime asks of the operating system, beyond C and POSIX threads. On Windows those
 * threads are MinGW's, which zig links in. */

#pragma once

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <sched.h>
#include <stddef.h>
#include <unistd.h>

#ifdef _WIN32

static inline void call_in_forked_child(void (*handler)(void)) { (void)handler; }

/* Ctrl-C is handled on a thread of its own, so there is no signal to block. */
static inline int start_thread(pthread_t *thread, const pthread_attr_t *attributes,
                               void *(*function)(void *), void *data) {
  return pthread_create(thread, attributes, function, data);
}

static inline int cores_of_affinity(void) { return pthread_num_processors_np(); }

#else
#include <signal.h>
#include <sys/mman.h>

static inline void call_in_forked_child(void (*handler)(void)) {
  pthread_atfork(NULL, NULL, handler);
}

/* pthread_create. Signals are for the host's own threads, except those that report a crash. */
static inline int start_thread(pthread_t *thread, const pthread_attr_t *attributes,
                               void *(*function)(void *), void *data) {
  sigset_t blocked, own;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGSEGV);
  sigdelset(&blocked, SIGBUS);
  sigdelset(&blocked, SIGILL);
  sigdelset(&blocked, SIGFPE);
  pthread_sigmask(SIG_SETMASK, &blocked, &own);
  int failed = pthread_create(thread, attributes, function, data);
  pthread_sigmask(SIG_SETMASK, &own, NULL);
  return failed;
}

static inline int cores_of_affinity(void) {
#ifdef __linux__
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
  long online = sysconf(_SC_NPROCESSORS_ONLN);
  return online > 1 ? (int)online : 1;
}

#endif

#ifdef __linux__

static inline void advise_huge_pages(void *start, size_t bytes) {
  madvise(start, bytes, MADV_HUGEPAGE);
}

/* Keeps a thread off the caller's core, which `avoided_core` remembers. While other threads spin, as
 * torch's do after each operator, no core looks idle, and Linux wakes a thread on the core of its
 * waker, where it is of no help. */
static inline void avoid_this_core(pthread_t thread, int *avoided_core) {
  int core = sched_getcpu();
  cpu_set_t allowed;
  if (core < 0 || core == *avoided_core) return;
  *avoided_core = core;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
  if (CPU_COUNT(&allowed) > 1) CPU_CLR(core, &allowed);
  pthread_setaffinity_np(thread, sizeof allowed, &allowed);
}

#else

static inline void advise_huge_pages(void *start, size_t bytes) {}
static inline void avoid_this_core(pthread_t thread, int *avoided_core) {}

#endif
