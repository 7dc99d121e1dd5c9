/* The little of ONNX Runtime's C API that we use. Its wheel has no header, but the API is a table of functions that
 * only ever grows at its end, so positions are stable. A test compares these with the real header. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 23, INVALID_ARGUMENT = 2 };
typedef enum { ANY_TENSOR = 0, FLOAT_TENSOR = 1, UINT8_TENSOR = 2, INT32_TENSOR = 6 } ElementType;

typedef struct Status Status;
typedef struct Value Value;
typedef struct ShapeInfo ShapeInfo;
typedef struct KernelInfo KernelInfo;
typedef struct Context Context;
typedef struct Domain Domain;
typedef struct SessionOptions SessionOptions;
typedef struct CustomOp CustomOp;

/* name, position, result, parameters */
#define API_FUNCTIONS(X)                                                                              \
  X(CreateStatus, 0, Status *, (int, const char *))                                                   \
  X(CreateCustomOpDomain, 26, Status *, (const char *, Domain **))                                    \
  X(CustomOpDomain_Add, 27, Status *, (Domain *, const CustomOp *))                                   \
  X(AddCustomOpDomain, 28, Status *, (SessionOptions *, Domain *))                                    \
  X(GetTensorMutableData, 51, Status *, (const Value *, void **))                                     \
  X(GetTensorElementType, 60, Status *, (const ShapeInfo *, ElementType *))                           \
  X(GetDimensionsCount, 61, Status *, (const ShapeInfo *, size_t *))                                  \
  X(GetDimensions, 62, Status *, (const ShapeInfo *, int64_t *, size_t))                              \
  X(GetTensorTypeAndShape, 65, Status *, (const Value *, ShapeInfo **))                               \
  X(KernelInfoGetAttribute_float, 85, Status *, (const KernelInfo *, const char *, float *))          \
  X(KernelInfoGetAttribute_int64, 86, Status *, (const KernelInfo *, const char *, int64_t *))        \
  X(KernelInfoGetAttribute_string, 87, Status *, (const KernelInfo *, const char *, char *, size_t *)) \
  X(KernelContext_GetInputCount, 88, Status *, (const Context *, size_t *))                           \
  X(KernelContext_GetOutputCount, 89, Status *, (const Context *, size_t *))                          \
  X(KernelContext_GetInput, 90, Status *, (const Context *, size_t, const Value **))                  \
  X(KernelContext_GetOutput, 91, Status *, (Context *, size_t, const int64_t *, size_t, Value **))    \
  X(ReleaseStatus, 93, void, (Status *))                                                              \
  X(ReleaseTensorTypeAndShapeInfo, 99, void, (ShapeInfo *))                                           \
  X(KernelInfo_GetInputCount, 230, Status *, (const KernelInfo *, size_t *))                          \
  X(KernelInfoGetConstantInput_tensor, 249, Status *, (const KernelInfo *, size_t, int *, const Value **)) \
  X(KernelContext_ParallelFor, 274, Status *, (const Context *, void (*)(void *, size_t), size_t, size_t, void *)) \
  X(GetTensorSizeInBytes, 318, Status *, (const Value *, size_t *))

typedef struct {
#define DECLARE(name, position, result, parameters) result(*name) parameters;
  API_FUNCTIONS(DECLARE)
#undef DECLARE
} Runtime;

extern Runtime ort;

typedef void (*AnyFunction)(void);

typedef struct {
  const AnyFunction *(*GetApi)(uint32_t version);
} ApiBase;

/* As of version 16. ONNX Runtime reads no field that is newer than `version`. */
enum { CUSTOM_OP_VERSION = 16 };
enum { REQUIRED_PORT, OPTIONAL_PORT, VARIADIC_PORT };
struct CustomOp {
  uint32_t version;
  AnyFunction CreateKernel;
  const char *(*GetName)(const CustomOp *);
  const char *(*GetExecutionProviderType)(const CustomOp *);
  ElementType (*GetInputType)(const CustomOp *, size_t);
  size_t (*GetInputTypeCount)(const CustomOp *);
  ElementType (*GetOutputType)(const CustomOp *, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp *);
  AnyFunction KernelCompute;
  void (*KernelDestroy)(void *);
  int (*GetInputCharacteristic)(const CustomOp *, size_t);
  int (*GetOutputCharacteristic)(const CustomOp *, size_t);
  int (*GetInputMemoryType)(const CustomOp *, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp *);
  int (*GetVariadicInputHomogeneity)(const CustomOp *);
  int (*GetVariadicOutputMinArity)(const CustomOp *);
  int (*GetVariadicOutputHomogeneity)(const CustomOp *);
  Status *(*CreateKernelV2)(const CustomOp *, const void *api, const KernelInfo *, void **);
  Status *(*KernelComputeV2)(void *, Context *);
};
