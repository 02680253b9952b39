/* The kernels that treat each row on its own. */
#include <math.h>

#include "vector.h"

void apply_norm(const Norm *norm, const float *xs, float *ys, int64_t rows, Worker *worker) {
    int64_t width = norm->width;
    FOR_ROWS (row, rows, width) {
        const float *x = xs + row * width;
        Floats sum = {0}, squares = {0};
        if (norm->bias)
            for (int64_t i = 0; i < width; i += LANES) sum += load_some(x + i, width - i, 0);
        float mean = sum_lanes(sum) / width;
        for (int64_t i = 0; i < width; i += LANES) {
            Floats centred = load_some(x + i, width - i, mean) - mean;
            squares += centred * centred;
        }
        float scale = 1 / sqrtf(sum_lanes(squares) / width + norm->eps);
        for (int64_t i = 0; i < width; i += LANES) {
            Floats y = (load_some(x + i, width - i, 0) - mean) * scale;
            y *= load_some(norm->weight + i, width - i, 0);
            if (norm->bias) y += load_some(norm->bias + i, width - i, 0);
            save_some(ys + row * width + i, width - i, y);
        }
    }
}

void summarise(const float *logits, int64_t rows, int64_t columns, float *moments, int32_t *best,
               Worker *worker) {
    FOR_TASKS (row, rows) {
        const float *x = logits + row * columns;
        Floats peaks = all(-INFINITY), sum = {0}, weighted = {0};
        Ints places = {0};
        for (int64_t i = 0; i < columns; i += LANES) {
            Floats next = load_some(x + i, columns - i, -INFINITY);
            Ints higher = next > peaks;
            peaks = choose(higher, next, peaks);
            places = (higher & (int32_t)i) | (~higher & places);
        }
        float peak = peaks[0];
        best[row] = places[0];
        for (int lane = 1; lane < LANES; lane++)
            if (peaks[lane] > peak || (peaks[lane] == peak && places[lane] + lane < best[row]))
                peak = peaks[lane], best[row] = places[lane] + lane;

        for (int64_t i = 0; i < columns; i += LANES) {
            Floats below = load_some(x + i, columns - i, MASK_VALUE) - peak;
            Floats weight = exponential(below);
            sum += weight;
            weighted += weight * at_least(below, all(MASK_VALUE)); /* 0 * -inf would be NaN */
        }
        moments[3 * row] = peak;
        moments[3 * row + 1] = sum_lanes(sum);
        moments[3 * row + 2] = sum_lanes(weighted);
    }
}
