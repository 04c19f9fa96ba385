/* Threads take tasks in order, by an atomic ticket. A task starts once `after` tasks have
 * finished, which separates the phases of a step with no barrier that every thread must reach.
 * So a task only ever waits for tasks that are running, and a late thread finds less to do.
 */

#include <sched.h>

#include "runtime.h"

/* About as long as a chunk takes. After that, whoever we wait for needs our core. */
enum { SPINS = 400000 };

void optgraph_wait(_Atomic int64_t *counter, int64_t target) {
  for (int64_t spins = 0; atomic_load_explicit(counter, memory_order_acquire) < target; spins++)
    if (spins > SPINS) sched_yield();
}

void optgraph_prepare(Job *job, const Task *tasks, int64_t count) {
  *job = (Job){.tasks = tasks, .count = count};
  fegetenv(&job->environment);
}

void optgraph_join(void *data) {
  Job *job = data;
  fenv_t own;
  fegetenv(&own);
  fesetenv(&job->environment);
  for (int64_t ticket; (ticket = atomic_fetch_add(&job->tickets, 1)) < job->count;) {
    const Task *task = &job->tasks[ticket];
    optgraph_wait(&job->finished, task->after);
    task->function(task);
    atomic_fetch_add(&job->finished, 1);
  }
  fesetenv(&own);
}
