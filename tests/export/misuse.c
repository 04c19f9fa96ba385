/* Every call of a library, right and wrong, for the sanitizers. It fails if a step allocates. */

#include <assert.h>
#include <stdlib.h>

#include "optgraph.h"

static _Thread_local volatile int allocations;
/* AddressSanitizer calls this, also for what it allocates itself in a new thread. */
void __sanitizer_malloc_hook(const volatile void *memory, size_t bytes) { allocations++; }

int main(int count, char **sizes) {
  assert(count == 1 + OPTGRAPH_TENSORS);
  for (int threads = 0; threads < 4; threads++) {
    optgraph_state *state = optgraph_create(threads);
    void *tensors[OPTGRAPH_TENSORS], *given[OPTGRAPH_TENSORS];
    const void *const *grads = (const void *const *)given;
    for (int n = 0; n < OPTGRAPH_TENSORS; n++) {
      size_t bytes = (size_t)atol(sizes[1 + n]);
      tensors[n] = calloc(bytes, 1), given[n] = calloc(bytes, 1);
      assert(optgraph_accumulate(state, NULL) && optgraph_bind(state, n, tensors[n], bytes + 1));
      assert(!optgraph_bind(state, n, tensors[n], bytes));
    }
    assert(!optgraph_accumulate(state, grads));

    int before = allocations;
#ifndef UNSANITIZED
    assert(before);
#endif
    assert(!optgraph_step(state, grads, NULL) && !optgraph_step(state, grads, NULL));
    assert(!optgraph_accumulate(state, grads));
    for (int n = -1; n <= OPTGRAPH_TENSORS; n++) {
      int is_known = n >= 0 && n < OPTGRAPH_TENSORS, is_running = n >= OPTGRAPH_PARAMETERS;
      const void *data = is_known ? given[n] : NULL;
      size_t bytes = is_known ? (size_t)atol(sizes[1 + n]) : 0;
      assert(!optgraph_apply(state, n, data) == (is_known && !is_running));
      assert(!optgraph_statistics(state, n, data, bytes) == (is_known && is_running));
    }
    optgraph_report report;
    assert(!optgraph_step(state, NULL, &report) && report.applied);
    assert(!optgraph_eval(state) && !optgraph_train(state));
    assert(!optgraph_set(state, "lr", NULL, 0.5) && optgraph_set(state, "lr", "", 0.5));
    assert(allocations == before);

    optgraph_buffer buffer;
    for (int n = 0; !optgraph_get_buffer(state, n, &buffer); n++)
      for (size_t byte = 0; byte < buffer.bytes; byte++) ((volatile char *)buffer.data)[byte] = 0;
    optgraph_destroy(state);
    for (int n = 0; n < OPTGRAPH_TENSORS; n++) free(tensors[n]), free(given[n]);
  }
  optgraph_destroy(NULL);
}
