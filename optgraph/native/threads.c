/* Workers sleep between steps, serve any caller, and are made anew in a forked child. */

#include "system.h"

#include <stdlib.h>

#include "runtime.h"

typedef struct Worker {
  struct Worker *next;
  pthread_t thread;
  pthread_mutex_t mutex;
  pthread_cond_t wake;
  /* The worker and the caller both try to take it, so a worker that wakes late is not awaited. */
  _Atomic(Job *) offer;
  _Atomic int64_t has_left;
  int avoided_core;
} Worker;

static pthread_mutex_t idle_mutex = PTHREAD_MUTEX_INITIALIZER;
static Worker *idle;
static bool is_forked;
/* Offered to a worker that is to end. */
static Job last_job;
/* A product's kernel holds its tiles there, which is more than musl and macOS give a thread. */
enum { STACK_BYTES = 2 << 20 };

/* In a forked child, which has none of its parent's threads. */
static void forget_workers(void) {
  pthread_mutex_init(&idle_mutex, NULL);
  idle = NULL;
  is_forked = true;
}

void optgraph_watch_forks(void) { call_in_forked_child(forget_workers); }

/* A worker's thread: it sleeps until a job is offered, and then helps with its tasks. */
static void *serve(void *data) {
  for (Worker *worker = data;;) {
    Job *job;
    pthread_mutex_lock(&worker->mutex);
    while (!(job = atomic_exchange(&worker->offer, NULL)))
      pthread_cond_wait(&worker->wake, &worker->mutex);
    pthread_mutex_unlock(&worker->mutex);
    if (job == &last_job) return NULL;
    optgraph_join(job);
    atomic_store(&worker->has_left, 1);
  }
}

/* Returns NULL if the system has no thread to give. The other threads then do its share. */
static Worker *start_worker(void) {
  Worker *worker = malloc(sizeof *worker);
  if (!worker) return NULL;
  *worker = (Worker){
      .mutex = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER, .avoided_core = -1};
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  int failed = start_thread(&worker->thread, &attributes, serve, worker);
  pthread_attr_destroy(&attributes);
  if (!failed) return worker;
  free(worker);
  return NULL;
}

static Worker *take_idle(void) {
  pthread_mutex_lock(&idle_mutex);
  Worker *worker = idle;
  if (worker) idle = worker->next;
  pthread_mutex_unlock(&idle_mutex);
  return worker;
}

static void make_idle(Worker *worker) {
  pthread_mutex_lock(&idle_mutex);
  worker->next = idle;
  idle = worker;
  pthread_mutex_unlock(&idle_mutex);
}

static void offer(Worker *worker, Job *job) {
  atomic_store(&worker->has_left, 0);
  pthread_mutex_lock(&worker->mutex);
  atomic_store(&worker->offer, job);
  pthread_mutex_unlock(&worker->mutex);
  pthread_cond_signal(&worker->wake);
}

/* Takes an offer back, or waits for the worker to leave the job if it took the offer first. */
static void dismiss(Worker *worker) {
  if (!atomic_exchange(&worker->offer, NULL)) optgraph_wait(&worker->has_left, 1);
  make_idle(worker);
}

int optgraph_start_workers(int count) {
  int started = 0;
  for (Worker *worker; started < count && (worker = start_worker()); started++) make_idle(worker);
  return started;
}

void optgraph_end_workers(int count) {
  for (Worker *worker; count-- > 0 && (worker = take_idle()); free(worker)) {
    offer(worker, &last_job);
    pthread_join(worker->thread, NULL);
    pthread_cond_destroy(&worker->wake);
    pthread_mutex_destroy(&worker->mutex);
  }
}

void optgraph_run(const Task *tasks, int64_t count, int threads) {
  Job job;
  optgraph_prepare(&job, tasks, count);
  Worker *helpers = NULL, *worker;
  while (--threads > 0 && ((worker = take_idle()) || (worker = start_worker()))) {
    worker->next = helpers;
    helpers = worker;
    avoid_this_core(worker->thread, &worker->avoided_core);
    offer(worker, &job);
  }
  optgraph_join(&job);
  while ((worker = helpers)) {
    helpers = worker->next;
    dismiss(worker);
  }
}

bool optgraph_run_in_openmp(const Task *tasks, int64_t count, Parallel *parallel, int threads) {
  if (is_forked) return false;
  Job job;
  optgraph_prepare(&job, tasks, count);
  parallel(optgraph_join, &job, (unsigned)threads, 0);
  return true;
}
