/* The prefix cache's radix tree: a hash table from a prefix and the next token to a row of the KV
   cache. engine/kv_cache.py owns the memory, and decides what is kept. */
#ifndef LOGITPACK_PREFIX_CACHE_H
#define LOGITPACK_PREFIX_CACHE_H

#include <stdbool.h>
#include <stdint.h>

enum { NO_ROW = -1 };

/* The table is chained, and has as many chains as rows. A link is a row plus one, so a table of
   zeros is empty. */
typedef struct {
    int64_t prefix; /* the number of the prefix that ends at this row */
    int64_t parent; /* with `token`, the key under which the row is cached */
    int32_t token;
    int32_t next;  /* the next row in this row's chain */
    int32_t chain; /* the first row in the chain that has this row's index */
} Row;

typedef struct {
    Row *rows;       /* [count] */
    bool *is_cached; /* [count] */
    int64_t count;
} PrefixCache;

/* A part of a tree in depth-first order. */
typedef struct {
    const int32_t *tokens, *depths; /* [count] each */
    int32_t *rows;                  /* [count] */
    int64_t count;
    int64_t *path; /* path[d] is the prefix of d tokens; there is room for `count` more */
    int64_t path_length;
} Nodes;

/* Writes each node's row, and stops once `most_missed` have none. Node i is number `first + i` of
   its plan. Returns how many were written, or -1 if a node's parent is not on the path. */
int64_t match_nodes(const PrefixCache *cache, Nodes *nodes, const int32_t *end_ids, int64_t first,
                    int64_t most_missed);

/* Returns false if a node's parent is not on the path. */
bool insert_nodes(PrefixCache *cache, Nodes *nodes);

void forget_rows(PrefixCache *cache, const int32_t *rows, int64_t count);

#endif
