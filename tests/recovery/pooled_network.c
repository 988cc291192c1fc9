/* A network as NNFusion arranges one: kernels on a pool of threads, tensors in one pool of memory, a concatenation
   that is only two neighbours there, and a result that is handed back as a pointer. A table holds its layers. */
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>

enum { H = 12, W = 18, MAP = H * W, WORKERS = 3 };
typedef struct Layer {
    void (*channel)(const struct Layer *, int);
    const float *x, *weights;
    float *y;
    int inputs, outputs, size;
} Layer;

static void convolve(const Layer *l, int o) {
    for (int p = 0; p < MAP; p++) {
        float sum = 0;
        for (int tap = 0; tap < l->inputs * l->size * l->size; tap++) {
            int i = p / W + tap / l->size % l->size - l->size / 2, j = p % W + tap % l->size - l->size / 2;
            if (i >= 0 && i < H && j >= 0 && j < W)
                sum += l->x[tap / l->size / l->size * MAP + i * W + j] * l->weights[o * l->inputs * l->size * l->size + tap];
        }
        l->y[o * MAP + p] = sum;
    }
}

static void relu(const Layer *l, int o) {
    for (float *y = l->y + o * MAP; y < l->y + (o + 1) * MAP; y++)
        if (*y < 0) *y = 0;
}

static void average(const Layer *l, int o) {
    for (int q = 0; q < 6; q++) {
        float sum = 0;
        for (int tap = 0; tap < 36; tap++) sum += l->x[o * MAP + (q / 3 * 6 + tap / 6) * W + q % 3 * 6 + tap % 6];
        l->y[o * 6 + q] = sum / 36;
    }
}

static sem_t waiting, finished;
static const Layer *running;
static _Atomic int taken;

static void *work(void *nothing) {
    for (;; sem_post(&finished)) {
        sem_wait(&waiting);
        running->channel(running, taken++);
    }
    return nothing;
}

static __attribute__((noinline)) void launch(const Layer *layer) {
    running = layer, taken = 0;
    for (int o = 0; o < layer->outputs; o++) sem_post(&waiting);
    for (int o = 0; o < layer->outputs; o++) sem_wait(&finished);
}

static Layer layers[5];
static volatile int count = 5;

__attribute__((noinline)) void network(const float *x, float **y) {
    layers[0].x = x;
    for (int k = 0; k < count; k++) launch(&layers[k]);
    *y = layers[4].y;
}

static float *constant(const char *path, size_t size) {
    float *values = calloc(size, sizeof(float));
    FILE *file = fopen(path, "rb");
    if (file && fread(values, sizeof(float), size, file)) fclose(file);
    return values;
}

int main(void) {
    float *stem = malloc(sizeof(float) * 24 * MAP), *joined = stem + 8 * MAP;
    layers[0] = (Layer){convolve, NULL, constant("Constant/first.bin", 600), stem, 3, 8, 5};
    layers[1] = (Layer){relu, stem, NULL, stem, 8, 8, 1};
    layers[2] = (Layer){convolve, stem, constant("Constant/second.bin", 576), joined, 8, 8, 3};
    layers[3] = (Layer){convolve, stem, constant("Constant/third.bin", 64), joined + 8 * MAP, 8, 8, 1};
    layers[4] = (Layer){average, joined, NULL, stem, 16, 16, 6};
    sem_init(&waiting, 0, 0), sem_init(&finished, 0, 0);
    for (pthread_t k = 0, thread; k < WORKERS; k++) pthread_create(&thread, NULL, work, NULL);
    float *x = calloc(3 * MAP, sizeof(float)), *y;
    network(x, &y);
    printf("%f\n", y[0]);
}
