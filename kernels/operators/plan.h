/* Operators do not compute: they check their operands and add stages to a plan. The threads then take the whole plan in
 * one hand-off. A stage begins when all the tasks of the one before it are done. */
#pragma once

#include "kernels.h"

enum { OWN_BYTES = 32768, MOST_TASKS = (1 << 22) - 1, MOST_STAGES = (1 << 20) - 1 };

/* `shared` is as large as any stage asked for, and lasts from stage to stage. `own` is this thread's, OWN_BYTES long. */
typedef struct {
  void *shared, *own;
} Scratch;

typedef struct {
  size_t tasks, shared_bytes;
  const void *job;
  void (*run)(const void *job, size_t first, size_t end, Scratch);
  /* Optional. Each thread calls it before its first task of the stage. */
  void (*begin)(const void *job, Scratch);
  /* Optional. Prefetches piece number `piece` of what the tasks from `task` on will read, while the thread waits. */
  void (*warm)(const void *job, size_t task, size_t piece);
} Stage;

typedef struct Entry Entry;
typedef struct Arena Arena;

typedef struct {
  Entry *first, *last;
  Arena *arena;
  size_t most_tasks, shared_bytes;
  atomic_bool damaged; /* a kernel found that a sparse matrix's offsets and masks disagree */
} Plan;

/* Zeroed memory that lasts until the plan is freed. NULL if there is none. */
void *plan_memory(Plan *, size_t bytes);
/* False if there is no memory, or the plan is past the limits above. */
bool plan_stage(Plan *, Stage);
void free_plan(Plan *);

/* Calls work(team, index) for each index below `count`, on as many threads as it has, and waits for them. */
typedef void Launch(void *launcher, void (*work)(void *team, size_t index), void *team, size_t count);

/* `threads_seen` remembers from run to run how many threads came. False if there is no memory. */
bool run_plan(const Plan *, atomic_size_t *threads_seen, Launch *, void *launcher);
