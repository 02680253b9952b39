/* Joins the summaries of a row of logits, one for each shard of the vocabulary. */
#ifndef LOGITPACK_SHARDS_H
#define LOGITPACK_SHARDS_H

#include <stdint.h>

typedef struct {
    float peak, sum, weighted; /* as in layers/vocabulary.py */
} Moments;

/* The log of the sum of exp(logit), and the entropy. Both are NaN if there is no distribution. A
   logit at or below `mask` stands for a banned token. */
void join_moments(const Moments *shards, int64_t count, float mask, double *log_total,
                  float *entropy);

#endif
