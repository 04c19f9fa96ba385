/* The onnxruntime front: a custom operator that links the tables in step.h to its inputs, and
 * runs their tasks in place on onnxruntime's own threads.
 */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <onnxruntime_c_api.h>

#include "runtime.h"

/* An input has `type`, or holds its bits as `stored_type`. A stacked one has any number of rows of
 * `size` elements. */
typedef struct {
  const char *name;
  ONNXTensorElementDataType type, stored_type;
  bool is_stacked;
  size_t size;
} Input;
typedef struct { ONNXTensorElementDataType type; size_t rank; int64_t length; } Output;

/* NAME, the counts, inputs[], outputs[], kernels[], image[], links[] and features[]. */
#include "step.h"

/* The symbols that `links` names, as embed/native.py numbers them. */
enum { BLOCK_SYMBOL, ZEROS_SYMBOL, SCRATCH_SYMBOL, FIRST_KERNEL };
enum { FIRST_OUTPUT = FIRST_KERNEL + KERNELS, FIRST_INPUT = FIRST_OUTPUT + OUTPUTS };
enum { FIRST_ROWS = FIRST_INPUT + INPUTS, SYMBOLS = FIRST_ROWS + INPUTS };
/* The first version that has KernelContext_ParallelFor. Later ones only add to it. */
enum { API_VERSION = 17, MOST_THREADS = 64 };

static const OrtApi *api;
/* Which CPU's kernels this one runs. */
static int variant;
static const double zeros[CHUNK];

#define TRY(call) do { OrtStatus *status = (call); if (status) return status; } while (0)

static OrtStatus *failure(OrtErrorCode code, const char *subject, const char *problem) {
  char message[1400];
  snprintf(message, sizeof message, "optgraph: %s %s", subject, problem);
  return api->CreateStatus(code, message);
}

static OrtStatus *find_address(const OrtValue *value, int64_t *symbol) {
  void *data;
  TRY(api->GetTensorMutableData((OrtValue *)value, &data));
  *symbol = (intptr_t)data;
  return NULL;
}

static OrtStatus *describe(const OrtValue *value, ONNXTensorElementDataType *type, size_t *size) {
  OrtTensorTypeAndShapeInfo *info;
  TRY(api->GetTensorTypeAndShape(value, &info));
  OrtStatus *status = api->GetTensorElementType(info, type);
  if (!status) status = api->GetTensorShapeElementCount(info, size);
  api->ReleaseTensorTypeAndShapeInfo(info);
  return status;
}

/* Checks an input, and enters its address and its count of rows among the symbols. */
static OrtStatus *find_input(OrtKernelContext *context, size_t index, int64_t *symbols) {
  const Input *input = &inputs[index];
  const OrtValue *value;
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  size_t size = 0;
  TRY(api->KernelContext_GetInput(context, index, &value));
  TRY(describe(value, &type, &size));
  size_t rows = input->is_stacked && input->size ? size / input->size : 1;
  if ((type != input->type && type != input->stored_type) || size != rows * input->size)
    return failure(ORT_INVALID_ARGUMENT, input->name, "has the wrong dtype or size");
  symbols[FIRST_ROWS + index] = (int64_t)rows;
  return find_address(value, &symbols[FIRST_INPUT + index]);
}

static OrtStatus *make_output(OrtKernelContext *context, size_t index, int64_t *symbols) {
  const Output *output = &outputs[index];
  OrtValue *value;
  TRY(api->KernelContext_GetOutput(context, index, &output->length, output->rank, &value));
  return find_address(value, &symbols[FIRST_OUTPUT + index]);
}

static void join(void *job, size_t worker) { optgraph_join(job); }

/* Links a copy of the image in `block`, and runs its tasks. Scratch memory follows the symbols. */
static OrtStatus *run(OrtKernelContext *context, int64_t *block, int64_t *symbols) {
  size_t count;
  TRY(api->KernelContext_GetInputCount(context, &count));
  if (count != INPUTS) return failure(ORT_INVALID_ARGUMENT, NAME, "has the wrong number of inputs");
  for (size_t index = 0; index < INPUTS; index++) TRY(find_input(context, index, symbols));
  for (size_t index = 0; index < OUTPUTS; index++) TRY(make_output(context, index, symbols));
  symbols[BLOCK_SYMBOL] = (intptr_t)block;
  symbols[ZEROS_SYMBOL] = (intptr_t)zeros;
  symbols[SCRATCH_SYMBOL] = (intptr_t)(symbols + SYMBOLS);
  for (size_t index = 0; index < KERNELS; index++)
    symbols[FIRST_KERNEL + index] = (intptr_t)kernels[variant][index];
  memcpy(block, image, sizeof image);
  for (size_t index = 0; index < LINKS; index++) block[links[index][0]] += symbols[links[index][1]];

  Job job;
  optgraph_prepare(&job, (const Task *)(block + FIRST_TASK), TASKS);
  size_t threads = TASKS / 4 < MOST_THREADS ? TASKS / 4 + 1 : MOST_THREADS;
  return api->KernelContext_ParallelFor(context, join, threads, 0, &job);
}

static OrtStatus *compute(void *kernel, OrtKernelContext *context) {
  int64_t *block = malloc(sizeof image + SYMBOLS * sizeof *block + SCRATCH_BYTES);
  if (!block) return failure(ORT_FAIL, NAME, "has run out of memory");
  OrtStatus *status = run(context, block, block + sizeof image / sizeof *block);
  free(block);
  return status;
}

/* The operator keeps nothing between calls, so it stands in for its own kernel. */
static OrtStatus *create(const OrtCustomOp *op, const OrtApi *table, const OrtKernelInfo *info,
                         void **kernel) {
  *kernel = (void *)op;
  return NULL;
}

static void destroy(void *kernel) {}
static const char *name(const OrtCustomOp *op) { return NAME; }
static const char *provider(const OrtCustomOp *op) { return "CPUExecutionProvider"; }
static size_t one_input(const OrtCustomOp *op) { return 1; }
static size_t output_count(const OrtCustomOp *op) { return OUTPUTS; }
static OrtMemType ordinary_memory(const OrtCustomOp *op, size_t index) { return OrtMemTypeDefault; }
static int of_mixed_types(const OrtCustomOp *op) { return 0; }
static int one(const OrtCustomOp *op) { return 1; }
static int last_version(const OrtCustomOp *op) { return INT32_MAX; }

static ONNXTensorElementDataType any_type(const OrtCustomOp *op, size_t index) {
  return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
}

static ONNXTensorElementDataType output_type(const OrtCustomOp *op, size_t index) {
  return outputs[index].type;
}

static OrtCustomOpInputOutputCharacteristic variadic(const OrtCustomOp *op, size_t index) {
  return INPUT_OUTPUT_VARIADIC;
}

static OrtCustomOpInputOutputCharacteristic required(const OrtCustomOp *op, size_t index) {
  return INPUT_OUTPUT_REQUIRED;
}

static const OrtCustomOp operator = {
    .version = API_VERSION,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputType = any_type,
    .GetInputTypeCount = one_input,
    .GetOutputType = output_type,
    .GetOutputTypeCount = output_count,
    .KernelDestroy = destroy,
    .GetInputCharacteristic = variadic,
    .GetOutputCharacteristic = required,
    .GetInputMemoryType = ordinary_memory,
    .GetVariadicInputMinArity = one,
    .GetVariadicInputHomogeneity = of_mixed_types,
    .GetVariadicOutputMinArity = one,
    .GetVariadicOutputHomogeneity = of_mixed_types,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
    .GetStartVersion = one,
    .GetEndVersion = last_version,
};

__attribute__((visibility("default")))
OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  api = base->GetApi(API_VERSION);
  if (!api) {
    api = base->GetApi(1);
    return failure(ORT_FAIL, "this library", "needs onnxruntime 1.17 or newer");
  }
  variant = optgraph_first_that_runs(features, VARIANTS);
  if (variant < 0) return failure(ORT_FAIL, "cannot load:", WRONG_CPU);
  OrtCustomOpDomain *domain;
  TRY(api->CreateCustomOpDomain("ai.optgraph", &domain));
  TRY(api->CustomOpDomain_Add(domain, &operator));
  return api->AddCustomOpDomain(options, domain);
}
