/* Several callers at once run tasks whose plain reads and writes race unless the phases hold. */

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime.h"

enum { WIDTH = 13, PHASES = 4, ROUNDS = 150, CALLERS = 3 };

/* Each cell becomes one more than the sum of the phase before it. */
static void kernel(const Task *task) {
  *task->result = 1;
  for (int64_t n = 0; n < task->count; n++) *task->result += task->zeros[n];
}

typedef struct { void (*function)(void *); void *data; } Member;

static void *member(void *data) {
  Member *work = data;
  work->function(work->data);
  return NULL;
}

/* As GOMP_parallel, whose own synchronisation a sanitizer cannot see. */
static void parallel(void (*function)(void *), void *data, unsigned threads, unsigned flags) {
  pthread_t other;
  Member work = {function, data};
  pthread_create(&other, NULL, member, &work);
  function(data);
  pthread_join(other, NULL);
}

static void *caller(void *is_ordered) {
  for (int round = 0; round < ROUNDS; round++) {
    double *cells = calloc(WIDTH * PHASES, sizeof *cells);
    Task *tasks = malloc(WIDTH * PHASES * sizeof *tasks);
    for (int n = 0; n < WIDTH * PHASES; n++) {
      int first = n / WIDTH * WIDTH;
      tasks[n] = (Task){.function = kernel, .after = is_ordered ? first : 0, .result = cells + n,
                        .count = first ? WIDTH : 0, .zeros = first ? cells + first - WIDTH : NULL};
    }
    if (round % 5) optgraph_run(tasks, WIDTH * PHASES, round % 5);
    else assert(optgraph_run_in_openmp(tasks, WIDTH * PHASES, parallel, 2));
    assert(!is_ordered || cells[WIDTH * PHASES - 1] == 1 + WIDTH * (1 + WIDTH * (1 + WIDTH)));
    free(tasks);
    free(cells);
  }
  return NULL;
}

/* With any argument the phases are not kept apart, which must be noticed. */
int main(int count, char **arguments) {
  pthread_t callers[CALLERS];
  optgraph_watch_forks();
  for (int n = 0; n < CALLERS; n++) pthread_create(&callers[n], NULL, caller, count > 1 ? NULL : "");
  for (int n = 0; n < CALLERS; n++) pthread_join(callers[n], NULL);
  char name[49];
  optgraph_cpu_name(name);
  for (size_t n = 0; optgraph_cpu_feature(n); n++) printf("%s ", optgraph_cpu_feature(n));
}
