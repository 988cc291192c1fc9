/* A network as C generators write it: one function, static buffers, no shapes. */
#include <math.h>
#include "weights.h"

static float features[6][13][18], active[6][13][18], pooled[6][4][6], logits[5];

void model(const float x[2][13][18], float y[5]) {
    for (int o = 0; o < 6; o++)
        for (int p = 0; p < 13; p++)
            for (int q = 0; q < 18; q++) {
                float sum = bias[o];
                for (int c = 0; c < 2; c++)
                    for (int i = -1; i <= 1; i++)
                        for (int j = -1; j <= 1; j++)
                            if (p + i >= 0 && p + i < 13 && q + j >= 0 && q + j < 18)
                                sum += x[c][p + i][q + j] * kernel[(o * 2 + c) * 9 + (i + 1) * 3 + j + 1];
                features[o][p][q] = sum;
            }
    for (int o = 0; o < 6; o++)
        for (int p = 0; p < 13; p++)
            for (int q = 0; q < 18; q++)
                active[o][p][q] = features[o][p][q] > 0 ? features[o][p][q] : 0;
    /* The last row is never read. */
    for (int o = 0; o < 6; o++)
        for (int p = 0; p < 4; p++)
            for (int q = 0; q < 6; q++) {
                float best = -3e38f;
                for (int i = 0; i < 3; i++)
                    for (int j = 0; j < 3; j++)
                        if (active[o][3 * p + i][3 * q + j] > best) best = active[o][3 * p + i][3 * q + j];
                pooled[o][p][q] = best;
            }
    float total = 0;
    for (int o = 0; o < 5; o++) {
        logits[o] = 0;
        for (int k = 0; k < 144; k++) logits[o] += ((const float *)pooled)[k] * matrix[o * 144 + k];
        total += expf(logits[o]);
    }
    for (int o = 0; o < 5; o++) y[o] = expf(logits[o]) / total;
}
