/* Each thread has a share of a stage's tasks and takes them in order, so that it reads long streams of weights. Then it
 * takes from the ends of the others' shares. Nobody waits for a thread that holds no task, so a plan finishes however
 * many threads come, and whenever they do. */
#include "operators/plan.h"

#include <stdlib.h>
#include <string.h>

#include "operators/system.h"

enum { MOST_THREADS = 256, MOST_PIECES = 48, SPINS_BEFORE_YIELDING = 1000, COUNT_BITS = 22, ARENA_BYTES = 32768 };

struct Arena {
  Arena *next;
  size_t spare; /* bytes at the start of `memory` */
  max_align_t memory[];
};

struct Entry {
  Stage stage;
  Entry *next;
  uint64_t number, tasks_before;
  atomic_size_t shares; /* settled by the first thread to arrive */
};

/* A stage's number, then how many of the share's tasks are taken from its start, then how many from its end. */
typedef struct {
  _Alignas(64) _Atomic uint64_t taken;
} Share;

typedef struct {
  const Plan *plan;
  void *shared;
  size_t expected;
  _Alignas(64) atomic_size_t joined;
  _Alignas(64) _Atomic uint64_t done; /* tasks, of all stages */
  Share shares[MOST_THREADS];
} Team;

void *plan_memory(Plan *plan, size_t bytes) {
  bytes = divide_up(bytes, sizeof(max_align_t)) * sizeof(max_align_t);
  if (!plan->arena || plan->arena->spare < bytes) {
    const size_t room = larger(bytes, ARENA_BYTES);
    Arena *arena = malloc(sizeof *arena + room);
    if (!arena) return NULL;
    *arena = (Arena){plan->arena, room};
    plan->arena = arena;
  }
  return memset((uint8_t *)plan->arena->memory + (plan->arena->spare -= bytes), 0, bytes);
}

void free_plan(Plan *plan) {
  for (Arena *arena; (arena = plan->arena); free(arena)) plan->arena = arena->next;
}

static uint64_t tasks_through(const Entry *entry) { return entry ? entry->tasks_before + entry->stage.tasks : 0; }

bool plan_stage(Plan *plan, Stage stage) {
  const uint64_t number = plan->last ? plan->last->number + 1 : 0;
  Entry *entry = stage.tasks <= MOST_TASKS && number <= MOST_STAGES ? plan_memory(plan, sizeof *entry) : NULL;
  if (!entry) return false;
  entry->stage = stage;
  entry->number = number;
  entry->tasks_before = tasks_through(plan->last);
  *(plan->last ? &plan->last->next : &plan->first) = entry;
  plan->last = entry;
  plan->most_tasks = larger(plan->most_tasks, stage.tasks);
  plan->shared_bytes = larger(plan->shared_bytes, stage.shared_bytes);
  return true;
}

static size_t share_start(const Entry *entry, size_t share, size_t shares) {
  return divide_up(entry->stage.tasks * share, shares);
}

/* Takes a quarter of what is left of a share. Returns how many tasks that is, and sets `first`. */
static size_t take(Team *team, const Entry *entry, size_t share, size_t shares, bool from_start, size_t *first) {
  const size_t start = share_start(entry, share, shares), end = share_start(entry, share + 1, shares);
  _Atomic uint64_t *taken = &team->shares[share].taken;
  for (uint64_t seen = atomic_load(taken); seen >> 2 * COUNT_BITS <= entry->number;) {
    const uint64_t now = seen >> 2 * COUNT_BITS == entry->number ? seen : entry->number << 2 * COUNT_BITS;
    const size_t low = start + (now >> COUNT_BITS & MOST_TASKS), high = end - (now & MOST_TASKS);
    const uint64_t count = divide_up(high - low, 4);
    *first = from_start ? low : high - count;
    if (!count || atomic_compare_exchange_weak(taken, &seen, now + (from_start ? count << COUNT_BITS : count)))
      return count;
  }
  return 0;
}

static void relax(size_t waited) {
  if (waited > SPINS_BEFORE_YIELDING) yield_core(); /* the thread that we wait for may need this core */
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static void join_stage(Team *team, Entry *entry, size_t me, Scratch scratch) {
  const Stage *stage = &entry->stage;
  size_t shares = atomic_load(&entry->shares);
  if (!shares) {
    const size_t proposed = larger(team->expected, atomic_load(&team->joined));
    if (atomic_compare_exchange_strong(&entry->shares, &shares, proposed)) shares = proposed;
  }
  const size_t mine = share_start(entry, me, shares);
  const size_t pieces = stage->warm && me < shares && mine < share_start(entry, me + 1, shares) ? MOST_PIECES : 0;
  for (size_t waited = 0; !waited || atomic_load(&team->done) < entry->tasks_before; waited++) {
    if (waited < pieces)
      stage->warm(stage->job, mine, waited);
    else
      relax(waited);
  }

  /* Finished tasks are reported before looking for more, so the stage ends with its last task and not with a search. */
  bool begun = !stage->begin;
  for (size_t offset = 0; offset < shares && atomic_load(&team->done) < tasks_through(entry); offset++) {
    const size_t share = (me + offset) % shares;
    size_t finished = 0;
    for (size_t first, count; (count = take(team, entry, share, shares, share == me, &first)); finished += count) {
      if (!begun) stage->begin(stage->job, scratch);
      begun = true;
      stage->run(stage->job, first, first + count, scratch);
    }
    if (finished) atomic_fetch_add(&team->done, finished);
  }
}

static void work(void *memory, size_t index) {
  (void)index; /* threads are numbered as they come */
  Team *team = memory;
  if (atomic_load(&team->done) == tasks_through(team->plan->last)) return;
  _Alignas(64) uint8_t own[OWN_BYTES];
  const size_t me = atomic_fetch_add(&team->joined, 1);
  for (Entry *entry = team->plan->first; entry; entry = entry->next)
    if (atomic_load(&team->done) < tasks_through(entry)) join_stage(team, entry, me, (Scratch){team->shared, own});
  /* A thread that left early would be handed another index, and be counted twice. */
  for (size_t waited = 0; atomic_load(&team->done) < tasks_through(team->plan->last); waited++) relax(waited);
}

bool run_plan(const Plan *plan, atomic_size_t *threads_seen, Launch *launch, void *launcher) {
  const size_t count = smaller(plan->most_tasks, MOST_THREADS);
  Team team;
  team.plan = plan;
  team.shared = plan->shared_bytes ? allocate_lines(divide_up(plan->shared_bytes, 64)) : NULL;
  if (plan->shared_bytes && !team.shared) return false;
  const size_t seen = atomic_load(threads_seen);
  team.expected = smaller(seen, count);
  atomic_init(&team.joined, 0);
  atomic_init(&team.done, 0);
  for (size_t share = 0; share < count; share++) atomic_init(&team.shares[share].taken, 0);
  if (count > 1)
    launch(launcher, work, &team, count);
  else
    work(&team, 0);
  atomic_store(threads_seen, larger(seen, atomic_load(&team.joined)));
  free_lines(team.shared);
  return true;
}
