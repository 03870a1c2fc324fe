/* A model that Oarlock exported. Any number of threads may call these functions at once. */

#ifndef OARLOCK_EXPORT_model_H
#define OARLOCK_EXPORT_model_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* These are the same in every export of one version, so a file may include several. */
#ifndef OARLOCK_INTERFACE_VERSION
#define OARLOCK_INTERFACE_VERSION 1

/* What a call returns. */
enum {
    OARLOCK_OK = 0,
    OARLOCK_BAD_ARGUMENT = 1,
    OARLOCK_BAD_WEIGHTS = 2,
    OARLOCK_BAD_PROCESSOR = 3,
    OARLOCK_BAD_INPUT = 4,
    OARLOCK_NO_MEMORY = 5
};

/* Element types. A bool is one byte. */
enum {
    OARLOCK_FLOAT32 = 1,
    OARLOCK_UINT8 = 2,
    OARLOCK_INT8 = 3,
    OARLOCK_UINT16 = 4,
    OARLOCK_INT16 = 5,
    OARLOCK_INT32 = 6,
    OARLOCK_INT64 = 7,
    OARLOCK_BOOL = 9,
    OARLOCK_FLOAT16 = 10,
    OARLOCK_FLOAT64 = 11,
    OARLOCK_UINT32 = 12,
    OARLOCK_UINT64 = 13,
    OARLOCK_BFLOAT16 = 16
};

/* Why a call failed, in UTF-8. Pass NULL where the status is enough. */
typedef struct oarlock_error {
    char message[1024];
} oarlock_error;

/* Row-major, with no gaps, and aligned to its elements. */
typedef struct oarlock_tensor {
    int64_t dtype;
    int64_t rank;
    const int64_t *shape;
    void *data;
    int64_t size_bytes;
} oarlock_tensor;

/* An input or an output. A length that is known only at run time is -1, and has a name or a formula. */
typedef struct oarlock_port {
    const char *name;
    int64_t dtype;
    int64_t rank;
    const int64_t *shape;
    const char *const *size_names; /* NULL for each fixed length */
} oarlock_port;

typedef struct oarlock_entry {
    const char *key;
    const char *value;
} oarlock_entry;

typedef struct oarlock_description {
    int64_t input_count;
    const oarlock_port *inputs;
    int64_t output_count;
    const oarlock_port *outputs;
    int64_t metadata_count;
    const oarlock_entry *metadata;
    const char *instruction_set; /* the one that was chosen for this processor */
    int64_t threads;
} oarlock_description;

#elif OARLOCK_INTERFACE_VERSION != 1
#error "this file includes exports with different versions of the interface"
#endif

typedef struct model_model model_model;

/* The OARLOCK_INTERFACE_VERSION of the library. */
int32_t model_version(void);

/* Reads the weights, whose path is in UTF-8 on Windows too. With 0 threads, a run uses every usable core. */
int32_t model_open(const char *weights, int64_t threads, model_model **model, oarlock_error *error);

/* It is valid until the model is closed. */
const oarlock_description *model_describe(const model_model *model);

/* Takes the inputs in the description's order, and only reads them. Gives an array of all the outputs. */
int32_t model_run(model_model *model, const oarlock_tensor *inputs, int64_t input_count,
    const oarlock_tensor **outputs, oarlock_error *error);

/* Frees the outputs of one run, before or after their model is closed. NULL is ignored. */
void model_free(const oarlock_tensor *outputs);

/* No run of this model may be in progress. NULL is ignored. */
void model_close(model_model *model);

#ifdef __cplusplus
}
#endif

#endif
