#include "shards.h"

#include <math.h>

void join_moments(const Moments *shards, int64_t count, float mask, double *log_total,
                  float *entropy) {
    double peak = mask, total = 0, weighted = 0;
    for (int64_t i = 0; i < count; i++)
        if (shards[i].peak > peak) peak = shards[i].peak;
    for (int64_t i = 0; i < count; i++) {
        /* A shard of banned tokens adds nothing. Its sums may be NaN, which is -inf minus -inf. */
        if (shards[i].peak < mask) continue;
        double shift = shards[i].peak - peak, scale = shift == 0 ? 1 : exp(shift);
        total += scale * shards[i].sum;
        weighted += scale * (shards[i].weighted + shards[i].sum * shift);
    }
    double log_sum = peak <= mask / 2 ? NAN : log(total);
    *log_total = peak + log_sum;
    *entropy = (float)(log_sum - weighted / total);
}
