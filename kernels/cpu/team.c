/* Each thread starts on a share of consecutive tasks, so that it reads memory in order and touches
   no other thread's counter. If it is then kept waiting, it helps with the other shares. */
#include "team.h"

#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>

enum {
    SPINS_BEFORE_HELPING = 100, /* a spin takes 20 to 50 ns */
    SPINS_BEFORE_YIELDING = 1000,
    HUGE_PAGE = 2 << 20,
};

struct Team {
    int threads;
    int64_t bytes, shared_bytes, own_bytes;
    _Alignas(CACHE_LINE) _Atomic int64_t done;   /* tasks of the present loop */
    _Alignas(CACHE_LINE) _Atomic int64_t closed; /* the number of the last loop that is done */
    /* A share's next task is in the low 32 bits, and the number of its loop above them. */
    struct {
        _Alignas(CACHE_LINE) _Atomic int64_t next;
    } shares[];
};

static _Atomic(Team *) spare;

static void unmap(Team *team) {
    if (team) munmap(team, team->bytes);
}

static Team *map(int64_t bytes) {
    Team *team = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (team == MAP_FAILED) return NULL;
    madvise(team, bytes, MADV_HUGEPAGE);
    team->bytes = bytes;
    return team;
}

static int64_t header_bytes(int threads) { return sizeof(Team) + threads * CACHE_LINE; }

Team *make_team(const Worker *measured, int threads) {
    int64_t bytes = header_bytes(threads) + measured->most + threads * measured->most_own;
    Team *team = atomic_exchange(&spare, NULL);
    if (!team || team->bytes < bytes) {
        unmap(team);
        /* Pages that are never touched cost nothing, and the next call may need a little more. */
        if (!(team = map(round_up(bytes + bytes / 2, HUGE_PAGE)))) return NULL;
    }
    team->threads = threads;
    team->shared_bytes = measured->most, team->own_bytes = measured->most_own;
    memset((void *)&team->done, 0, header_bytes(threads) - offsetof(Team, done));
    return team;
}

Worker join_team(Team *team, int index) {
    Worker worker = {.team = team, .index = index, .threads = team->threads};
    worker.last_closed = index == 0 ? 0 : -1;
    worker.shared = (uintptr_t)team + header_bytes(team->threads);
    worker.own = worker.shared + team->shared_bytes + index * team->own_bytes;
    return worker;
}

void end_team(Team *team) { unmap(atomic_exchange(&spare, team)); }

void release_working_memory(void) { end_team(NULL); }

static bool is_closed(const Worker *worker) { return worker->team->closed >= worker->loop; }

static void close_loop(Worker *worker) {
    atomic_store_explicit(&worker->team->closed, worker->loop, memory_order_release);
    worker->last_closed = worker->loop;
}

static bool closes_within(const Worker *worker, int spins) {
    for (; spins > 0 && !is_closed(worker); spins--) __builtin_ia32_pause();
    return spins > 0;
}

static int64_t await_loop(const Worker *worker) {
    /* The thread that is awaited may need this very core. */
    if (!closes_within(worker, SPINS_BEFORE_YIELDING))
        while (!is_closed(worker)) sched_yield();
    return -1;
}

int64_t start_loop(Worker *worker, int64_t count, int64_t floats_each) {
    worker->loop++, worker->count = count, worker->visited = 0;
    if (count <= 0) return -1;
    worker->is_alone = worker->threads == 1 || count == 1 || count * floats_each < WORTH_SHARING;
    /* A count that was read too late may be wrong, but then its loop is closed. */
    atomic_thread_fence(memory_order_acquire);
    int64_t closed = worker->team->closed;
    if (closed >= worker->loop) return -1;
    if (!worker->is_alone) return claim_tasks(worker);
    if (closed != worker->last_closed) return await_loop(worker);
    worker->end = count;
    return worker->task = 0;
}

/* Claims a quarter of what is left of a share, so that the last claims are small. */
static bool claim_from(Worker *worker, int share) {
    _Atomic int64_t *counter = &worker->team->shares[share].next;
    int64_t base = worker->loop << 32, first = base + share_start(worker, share, worker->count);
    int64_t end = base + share_start(worker, share + 1, worker->count);
    for (int64_t seen = first < end ? *counter : end; seen < end;) {
        int64_t next = larger(seen, first), count = pieces(end - next, 4);
        if (atomic_compare_exchange_weak(counter, &seen, next + count)) {
            worker->task = next - base, worker->end = worker->task + count;
            worker->unreported += count;
            return true;
        }
    }
    return false;
}

static void report(Worker *worker) {
    if (worker->unreported && (worker->team->done += worker->unreported) == worker->count) {
        atomic_store_explicit(&worker->team->done, 0, memory_order_relaxed);
        close_loop(worker);
    }
    worker->unreported = 0;
}

int64_t claim_tasks(Worker *worker) {
    if (worker->is_alone) {
        close_loop(worker);
        return -1;
    }
    for (; worker->visited < worker->threads; worker->visited++) {
        if (claim_from(worker, (worker->index + worker->visited) % worker->threads))
            return worker->task;
        report(worker);
        if (closes_within(worker, worker->visited ? 1 : SPINS_BEFORE_HELPING)) return -1;
    }
    return await_loop(worker);
}
