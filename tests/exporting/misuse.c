/* Uses two exports of the upscaler from several threads, and makes each mistake that a C caller can. */

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"
#include "other.h"

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, error.message), exit(1)
#define REFUSED(call, status, words) REQUIRE((call) == status && strstr(error.message, words))

enum { SIDE = 12, THREADS = 3, RUNS = 25 };

static float pixels[3 * SIDE * SIDE];
static const int64_t shape[] = {1, 3, SIDE, SIDE};
static const oarlock_tensor picture = {OARLOCK_FLOAT32, 4, shape, pixels, sizeof pixels};
static model_model *model;
static const oarlock_tensor *expected;

static void *run_often(void *unused) {
    for (int run = 0; run < RUNS; run++) {
        const oarlock_tensor *y;
        oarlock_error error;
        REQUIRE(model_run(model, &picture, 1, &y, &error) == OARLOCK_OK && !error.message[0]);
        REQUIRE(y->size_bytes == 4 * sizeof pixels && !memcmp(y->data, expected->data, 4 * sizeof pixels));
        model_free(y);
    }
    return unused;
}

static void refuse_input(oarlock_tensor x, const char *words) {
    const oarlock_tensor *y = &x;
    oarlock_error error;
    REFUSED(model_run(model, &x, 1, &y, &error), OARLOCK_BAD_INPUT, words);
    REQUIRE(!y && model_run(model, &x, 1, &y, NULL) == OARLOCK_BAD_INPUT);
}

int main(int argc, char **argv) {
    oarlock_error error = {""};
    const oarlock_tensor *y;
    other_model *other;
    REQUIRE(argc == 3);
    for (int i = 0; i < 3 * SIDE * SIDE; i++) pixels[i] = (float)(i % 17) / 17;

    REFUSED(model_open(NULL, 0, &model, &error), OARLOCK_BAD_ARGUMENT, "NULL");
    REFUSED(model_open(argv[1], 0, NULL, &error), OARLOCK_BAD_ARGUMENT, "no place");
    REFUSED(model_open(argv[1], -12, &model, &error), OARLOCK_BAD_ARGUMENT, "not -12");
    REFUSED(model_open("missing", 0, &model, &error), OARLOCK_BAD_WEIGHTS, "missing cannot be opened");
    REFUSED(model_open(argv[0], 0, &model, &error), OARLOCK_BAD_WEIGHTS, "is not a file of");
    REQUIRE(!model && !model_open(argv[1], 0, &model, &error) && !other_open(argv[2], 1, &other, &error));

    const oarlock_description *about = other_describe(other);
    REQUIRE(about->threads == 1 && about->input_count == 1 && !strcmp(about->inputs->name, "picture"));
    REQUIRE(about->inputs->shape[0] == -1 && about->inputs->size_names[0] && !about->inputs->size_names[1]);
    REQUIRE(!other_run(other, &picture, 1, &expected, &error));
    other_close(other);

    REFUSED(model_run(NULL, &picture, 1, &y, &error), OARLOCK_BAD_ARGUMENT, "NULL");
    REFUSED(model_run(model, NULL, 1, &y, &error), OARLOCK_BAD_ARGUMENT, "NULL");
    REFUSED(model_run(model, &picture, 1, NULL, &error), OARLOCK_BAD_ARGUMENT, "no place");
    REFUSED(model_run(model, &picture, 2, &y, &error), OARLOCK_BAD_INPUT, "2 inputs were given instead of 1");
    const int64_t negative[] = {1, 3, -SIDE, -SIDE}, wrapping[] = {1, 3, INT64_C(1) << 32, INT64_C(1) << 32};
    const int64_t f32 = OARLOCK_FLOAT32, size = sizeof pixels;
    refuse_input((oarlock_tensor){OARLOCK_INT32, 4, shape, pixels, size}, "must be float32, not int32");
    refuse_input((oarlock_tensor){99, 4, shape, pixels, size}, "not an unknown dtype");
    refuse_input((oarlock_tensor){f32, 99, shape, pixels, size}, "must have rank 4, not 99");
    refuse_input((oarlock_tensor){f32, 4, NULL, pixels, size}, "has no shape");
    refuse_input((oarlock_tensor){f32, 4, shape, NULL, size}, "has no data");
    refuse_input((oarlock_tensor){f32, 4, shape, (char *)pixels + 1, size}, "is not aligned");
    refuse_input((oarlock_tensor){f32, 4, shape, pixels, 4}, "has 4 bytes, but its shape takes 1728");
    refuse_input((oarlock_tensor){f32, 4, negative, pixels, size}, "has the length -12 on axis 2");
    refuse_input((oarlock_tensor){f32, 4, wrapping, pixels, 0}, "does not fit in 64 bits");

    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) REQUIRE(!pthread_create(&threads[i], NULL, run_often, NULL));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    model_close(model);
    other_free(expected);
    model_close(NULL);
    model_free(NULL);
    return 0;
}
