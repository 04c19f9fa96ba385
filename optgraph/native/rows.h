/* Finds the repeats among a sparse gradient's indices, without sorting them. */

#pragma once

#include "runtime.h"

/* A sparse gradient whose repeats are summed. `RowSum` in format/plan.py explains its words. */
typedef struct {
  int64_t count;
  int64_t *rows;
  void *sums;
  int32_t *positions;
} RowSum;

/* Lists each row that `indices` name and `sum` lacks, and groups the indices by their positions:
 * `order[bounds[p]]` to `order[bounds[p + 1] - 1]` are the places of those at position p, rising.
 *
 * Each index must be a row of the table. `order` has room for `count` words, and `bounds` for two
 * more than there will be rows in the list. The sums themselves are left to a kernel. */
INTERNAL void optgraph_group_rows(RowSum *sum, const int64_t *indices, int64_t count,
                                  int64_t *bounds, int64_t *order);
