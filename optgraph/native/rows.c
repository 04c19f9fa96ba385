/* rows.h describes this. */

#include "rows.h"

#include <string.h>

/* The positions of a large table are seldom in the cache. */
enum { INDICES_AHEAD = 16 };

void optgraph_group_rows(RowSum *sum, const int64_t *indices, int64_t count, int64_t *bounds,
                         int64_t *order) {
  int64_t listed = sum->count, *rows = sum->rows;
  int32_t *positions = sum->positions;

  /* Each position's count goes two words on, so that filling `order` leaves its start in place. */
  int64_t *counts = bounds + 2;
  memset(bounds, 0, (size_t)(listed + 2) * sizeof *bounds);
  for (int64_t n = 0; n < count; n++) {
    if (n + INDICES_AHEAD < count) __builtin_prefetch(&positions[indices[n + INDICES_AHEAD]]);
    int64_t row = indices[n], position = positions[row];
    if (position >= listed || rows[position] != row) {
      position = listed++;
      positions[row] = (int32_t)position;
      rows[position] = row;
      counts[position] = 0;
    }
    counts[position]++;
  }
  for (int64_t position = 1; position < listed; position++) counts[position] += counts[position - 1];
  for (int64_t n = 0; n < count; n++) order[bounds[positions[indices[n]] + 1]++] = n;
  sum->count = listed;
}
