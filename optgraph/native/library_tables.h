/* The rows of the tables in step.h, which export/tables.py writes for library.c.
 *
 * A place is an offset in bytes in the state's memory, or -1 for none. A kernel is a number in
 * `kernels`. The block is the step's calls, as runtime/backends/tables.py lays them out.
 */

#pragma once

#include "protocol.h"

/* The cells of the block that take one address are cells[first] to cells[end - 1]. */
typedef struct { int32_t first, end; } Symbol;
/* A symbol whose address is a place. */
typedef struct { int64_t place; Symbol symbol; } Link;
typedef struct { const char *name; int32_t index; } Name;

/* A part of the state that a host saves. A tensor that the host binds has no place. */
typedef struct {
  const char *name;
  char dtype[8];       /* A pointer would cost a relocation in each row. */
  int32_t rank, shape; /* `shape` is an index in `shapes`. */
  int64_t bytes, place;
  /* For an average: the place of its counter, its parameter's index, and the kernel that copies
   * that parameter into it. Otherwise -1. */
  int64_t updates;
  int32_t averaged, start;
} Buffer;

/* A parameter whose gradient names rows. All but its lengths and its kernel are places: those of its
 * `RowSum`, of that one's three arrays, and of the bounds that optgraph_group_rows fills. */
typedef struct {
  int64_t rows, row_length, row_bytes;
  int64_t row_sum, listed, sums, positions, bounds;
  int32_t sum_rows;
} Table;

/* A parameter or a running state. */
typedef struct {
  int64_t size, grad_bytes;
  int64_t master, sum;   /* The place of its master, and the offset of its sum among the sums. */
  int32_t gather, widen; /* The kernels that add a gradient to that sum, and start that master. */
  int32_t table;         /* Its place in `tables` if it is sparse, and else -1. */
  /* Its own address, that of its gradient or its statistics, and the count of the statistics. */
  Symbol own, given, rows;
} Tensor;

/* A counter or a scalar state with 8 bytes for each of `count` tensors, from the index `first`. */
typedef struct { int64_t count, first, place; } Vector;

/* Neighbouring tasks that differ only in where they start and where they leave their results. */
typedef struct {
  int32_t tasks, kernel, owner, after, call, count, result, start_step, result_step;
  int64_t start;
} Run;

/* The twins of a kernel that read a float32 sum of 16-bit gradients, and a sum with an addend. */
typedef struct { int32_t wide, summed; } Twins;

/* For each row of `settings`: how a host names it, its range in words, and the id under which it is
 * saved. One that is not saved has the id 0. */
typedef struct { const char *key, *group, *range; int64_t id; } SettingName;

/* A weight that differs between train and eval mode, and the kernel that moves it into each. Their
 * call is the words `first` to `end` - 1: the weight's size and address, and then `mode_places`. */
typedef struct { int32_t tensor, to_train, to_eval, first, end; } ModeChange;
