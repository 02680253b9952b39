/* How the threads of one call share out work and memory.

   Every thread runs the same code, in which all work is inside FOR_TASKS or FOR_ROWS loops. A loop
   ends when its tasks are done, whichever threads did them. So a thread that has lost its core to
   another program skips the loops that it misses. The others wait for it only while it has a task,
   when a small loop falls to it, and at the end of the call.

   Such a thread may be far behind, so code outside a task must not use working memory, except to
   read a loop's count. That code also runs once beforehand, with no team and no tasks, to find how
   much working memory the call needs. */
#ifndef LOGITPACK_TEAM_H
#define LOGITPACK_TEAM_H

#include <stdbool.h>
#include <stdint.h>

enum { CACHE_LINE = 64 };

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }
static inline int64_t round_up(int64_t count, int64_t size) { return pieces(count, size) * size; }

typedef struct Team Team;

typedef struct {
    Team *team; /* NULL while memory is being measured */
    int index, threads;
    uintptr_t shared, own;  /* where the team's working memory starts, and this thread's */
    int64_t used;           /* bytes of the team's; a kernel sets it back to give memory back */
    int64_t most, most_own; /* bytes */
    int64_t loop, count;    /* the present loop's number, and its count of tasks */
    int64_t task, end;      /* the tasks that this thread has claimed */
    int64_t unreported;     /* tasks that it has claimed, and not yet reported as done */
    int visited;            /* how many threads' shares it has found empty */
    int64_t last_closed;    /* the last loop that it ended; it does the next, if that is small */
    bool is_alone;          /* in the present loop */
} Worker;

/* `measured` has been through the call once. It gives NULL when memory runs out. */
Team *make_team(const Worker *measured, int threads);
Worker join_team(Team *team, int index);
void end_team(Team *team);

/* New pages are slow to touch, so one team's memory is kept for the next, until this is called. */
void release_working_memory(void);

/* These give a task's number, or -1 once the whole team has finished the loop. */
int64_t start_loop(Worker *worker, int64_t count, int64_t floats_each);
int64_t claim_tasks(Worker *worker);

/* Below this many floats, a loop takes less time than telling other cores of it. */
enum { WORTH_SHARING = 1 << 13 };

/* A count that is read from working memory must be at least 1. */
#define FOR_TASKS(name, count) FOR_ROWS (name, count, WORTH_SHARING)
#define FOR_ROWS(name, count, floats_each)                                                         \
    for (int64_t name = worker->team ? start_loop(worker, count, floats_each) : -1; name >= 0;     \
         name = ++worker->task < worker->end ? worker->task : claim_tasks(worker))

/* The task at which a thread starts. */
static inline int64_t share_start(const Worker *worker, int thread, int64_t count) {
    return pieces(count * thread, worker->threads);
}

/* Every thread gets the same address. */
static inline void *shared_memory(Worker *worker, int64_t bytes) {
    uintptr_t start = worker->shared + worker->used;
    worker->used += round_up(bytes, CACHE_LINE);
    worker->most = larger(worker->most, worker->used);
    return (void *)start;
}
#define SHARED(type, rows, columns)                                                                \
    ((type *)shared_memory(worker, (rows) * (columns) * sizeof(type)))

/* It is for the tasks of the next loop only. */
static inline void *own_memory(Worker *worker, int64_t bytes) {
    worker->most_own = larger(worker->most_own, round_up(bytes, CACHE_LINE));
    return (void *)worker->own;
}

#endif
