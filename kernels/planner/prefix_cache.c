#include "prefix_cache.h"

/* The link that points to the row with this key, or else the empty link that ends its chain. */
static int32_t *find(const PrefixCache *cache, int64_t parent, int32_t token) {
    const uint64_t golden = 0x9e3779b97f4a7c15;
    uint64_t hash = (uint64_t)parent * golden + (uint32_t)token;
    hash = (hash ^ hash >> 32) * golden >> 32;
    int32_t *link = &cache->rows[hash * (uint64_t)cache->count >> 32].chain;
    while (*link) {
        Row *row = &cache->rows[*link - 1];
        if (row->parent == parent && row->token == token) break;
        link = &row->next;
    }
    return link;
}

static void forget_row(PrefixCache *cache, int32_t index) {
    if (!cache->is_cached[index]) return;
    const Row *row = &cache->rows[index];
    *find(cache, row->parent, row->token) = row->next;
    cache->is_cached[index] = false;
}

static bool has_parent(const Nodes *nodes, int64_t node) {
    return 0 <= nodes->depths[node] && nodes->depths[node] < nodes->path_length;
}

static void extend_path(Nodes *nodes, int64_t node, int64_t prefix) {
    nodes->path_length = nodes->depths[node] + 1;
    nodes->path[nodes->path_length++] = prefix;
}

int64_t match_nodes(const PrefixCache *cache, Nodes *nodes, const int32_t *end_ids, int64_t first,
                    int64_t most_missed) {
    int64_t node = 0, missed_until = 0;
    for (; node < nodes->count; node++) {
        int32_t row = NO_ROW;
        if (node >= missed_until) {
            if (!has_parent(nodes, node)) return -1;
            row = *find(cache, nodes->path[nodes->depths[node]], nodes->tokens[node]) - 1;
            if (row == NO_ROW)
                missed_until = end_ids[node] - first; /* Nothing below a miss can be cached. */
            else
                extend_path(nodes, node, cache->rows[row].prefix);
        }
        if (row == NO_ROW && !most_missed--) break;
        nodes->rows[node] = row;
    }
    return node;
}

bool insert_nodes(PrefixCache *cache, Nodes *nodes) {
    for (int64_t node = 0; node < nodes->count; node++) {
        if (!has_parent(nodes, node)) return false;
        int32_t index = nodes->rows[node];
        Row *row = &cache->rows[index];
        forget_row(cache, index);
        row->parent = nodes->path[nodes->depths[node]];
        row->token = nodes->tokens[node];
        row->next = 0;
        int32_t *link = find(cache, row->parent, row->token);
        if (*link) {
            const Row *older = &cache->rows[*link - 1];
            row->prefix = older->prefix;
            row->next = older->next;
            cache->is_cached[*link - 1] = false;
        }
        *link = index + 1;
        cache->is_cached[index] = true;
        extend_path(nodes, node, row->prefix);
    }
    return true;
}

void forget_rows(PrefixCache *cache, const int32_t *rows, int64_t count) {
    for (int64_t i = 0; i < count; i++) forget_row(cache, rows[i]);
}
