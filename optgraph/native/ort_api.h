/* The few parts of onnxruntime's C API that the operator needs. Its tables only ever grow. */

#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 17, INVALID_ARGUMENT = 2, FAILURE = 1, VARIADIC = 2 };

/* Positions in OrtApi, which is an array of function pointers. */
enum {
  Api_CreateStatus = 0,
  Api_CreateCustomOpDomain = 26,
  Api_CustomOpDomain_Add = 27,
  Api_AddCustomOpDomain = 28,
  Api_GetTensorMutableData = 51,
  Api_GetTensorElementType = 60,
  Api_GetTensorShapeElementCount = 64,
  Api_GetTensorTypeAndShape = 65,
  Api_KernelContext_GetInputCount = 88,
  Api_KernelContext_GetInput = 90,
  Api_KernelContext_GetOutput = 91,
  Api_ReleaseTensorTypeAndShapeInfo = 99,
  Api_KernelContext_ParallelFor = 274,
};

typedef struct {
  void *const *(*GetApi)(uint32_t version);
} ApiBase;

typedef struct {
  uint32_t version;
  void *CreateKernel;
  const char *(*GetName)(const void *);
  const char *(*GetExecutionProviderType)(const void *);
  int (*GetInputType)(const void *, size_t);
  size_t (*GetInputTypeCount)(const void *);
  int (*GetOutputType)(const void *, size_t);
  size_t (*GetOutputTypeCount)(const void *);
  void *KernelCompute;
  void (*KernelDestroy)(void *);
  int (*GetInputCharacteristic)(const void *, size_t);
  int (*GetOutputCharacteristic)(const void *, size_t);
  int (*GetInputMemoryType)(const void *, size_t);
  int (*GetVariadicInputMinArity)(const void *);
  int (*GetVariadicInputHomogeneity)(const void *);
  int (*GetVariadicOutputMinArity)(const void *);
  int (*GetVariadicOutputHomogeneity)(const void *);
  void *(*CreateKernelV2)(const void *, const void *, const void *, void **);
  void *(*KernelComputeV2)(void *, void *);
  void *InferOutputShapeFn;
  int (*GetStartVersion)(const void *);
  int (*GetEndVersion)(const void *);
} CustomOp;
