/* Runs an exported model with one float32 input on raw files, and writes its first output.
 *
 *     oarlock export examples/upscaler -o model
 *     cc examples/exported/run.c -Imodel -Lmodel -lmodel -Wl,-rpath,model -o run
 *     ./run model/model.weights input.bin output.bin 1 3 64 64
 */

#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { MOST_AXES = 8 };

static int fail(const char *message, const char *detail) {
    fprintf(stderr, "%s%s\n", message, detail);
    return 1;
}

/* The whole file, or NULL. */
static void *read_file(const char *path, int64_t *size_bytes) {
    FILE *file = fopen(path, "rb");
    if (!file) return NULL;
    fseek(file, 0, SEEK_END);
    long size = ftell(file);
    rewind(file);
    void *data = size < 0 ? NULL : malloc((size_t)size + 1);
    if (data) *size_bytes = (int64_t)fread(data, 1, (size_t)size, file);
    fclose(file);
    return data;
}

static int write_file(const char *path, const oarlock_tensor *tensor) {
    FILE *file = fopen(path, "wb");
    if (!file) return fail("cannot write ", path);
    size_t written = fwrite(tensor->data, 1, (size_t)tensor->size_bytes, file);
    return fclose(file) || written != (size_t)tensor->size_bytes ? fail("cannot write ", path) : 0;
}

static int run(model_model *model, const oarlock_tensor *input, const char *output_path) {
    const oarlock_description *about = model_describe(model);
    const oarlock_tensor *outputs;
    oarlock_error error;
    if (model_run(model, input, 1, &outputs, &error) != OARLOCK_OK) return fail(error.message, "");

    printf("%s", about->instruction_set);
    for (int64_t axis = 0; axis < outputs[0].rank; axis++) printf(" %lld", (long long)outputs[0].shape[axis]);
    printf("\n");
    int status = write_file(output_path, &outputs[0]);
    model_free(outputs);
    return status;
}

int main(int argc, char **argv) {
    if (argc < 4 || argc > 4 + MOST_AXES) return fail("usage: run WEIGHTS INPUT OUTPUT LENGTH...", "");
    if (model_version() != OARLOCK_INTERFACE_VERSION) return fail("the header is another library's", "");

    int64_t shape[MOST_AXES];
    oarlock_tensor input = {.dtype = OARLOCK_FLOAT32, .rank = argc - 4, .shape = shape};
    for (int axis = 0; axis < input.rank; axis++) shape[axis] = atoll(argv[4 + axis]);
    input.data = read_file(argv[2], &input.size_bytes);
    if (!input.data) return fail("cannot read ", argv[2]);

    model_model *model;
    oarlock_error error;
    int status = model_open(argv[1], 0, &model, &error) ? fail(error.message, "") : run(model, &input, argv[3]);
    model_close(model);
    free(input.data);
    return status;
}
