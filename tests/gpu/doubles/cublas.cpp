// The double of cuBLAS: cublasGemmEx as its manual defines it, column-major.
#include <cublas_v2.h>

#include <vector>

#include "fake_gpu.h"

struct cublasContext {
  cudaStream_t stream;
  cublasMath_t mode;
};

static size_t size_of(cudaDataType type) { return type == CUDA_R_32F ? 4 : 2; }

static float get(const void* all, cudaDataType type, size_t at) {
  if (type == CUDA_R_32F) return ((const float*)all)[at];
  if (type == CUDA_R_16F) return ((const _Float16*)all)[at];
  return ((const __nv_bfloat16*)all)[at];
}

static void put(void* all, cudaDataType type, size_t at, float value) {
  if (type == CUDA_R_32F)
    ((float*)all)[at] = value;
  else if (type == CUDA_R_16F)
    ((_Float16*)all)[at] = value;
  else
    ((__nv_bfloat16*)all)[at] = value;
}

static void check(const char* name, const void* at, cudaDataType type, int rows, int cols,
                  int lead) {
  REQUIRE(rows > 0 && cols > 0 && lead >= rows, "%s is %d by %d, with a stride of %d", name, rows,
          cols, lead);
  fake::check_span(at, ((size_t)(cols - 1) * lead + rows) * size_of(type), name);
}

cublasStatus_t cublasGetProperty(libraryPropertyType type, int* value) {
  *value = type == MAJOR_VERSION ? fake::setting("DOUBLE_TOOLKIT", 13) : 0;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  fake::current_gpu();
  return *handle = new cublasContext{}, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return handle->mode = mode, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                            int m, int n, int k, const void* alpha_at, const void* a,
                            cudaDataType a_type, int lda, const void* b, cudaDataType b_type,
                            int ldb, const void* beta_at, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t) {
  bool old = fake::setting("DOUBLE_ARCHITECTURE", 86) < 80;
  if (a_type != b_type || (c_type != a_type && c_type != CUDA_R_32F) ||
      (old && a_type == CUDA_R_16BF)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  REQUIRE(compute == (a_type == CUDA_R_32F ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F) &&
              handle->mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
          "a product that may be summed in less than f32, or without tensor cores");
  bool flip_a = op_a != CUBLAS_OP_N, flip_b = op_b != CUBLAS_OP_N;
  check("A", a, a_type, flip_a ? k : m, flip_a ? m : k, lda);
  check("B", b, b_type, flip_b ? n : k, flip_b ? k : n, ldb);
  check("C", c, c_type, m, n, ldc);
  fake::note("gemm %d %d %d %zu", m, n, k, 8 * size_of(a_type));
  float alpha = *(const float*)alpha_at, beta = *(const float*)beta_at;
  alpha *= 1 + fake::setting("DOUBLE_GEMM_SKEW", 0) / 100.0f;
  fake::enqueue(handle->stream, [=] {
    std::vector<float> row(k), cols((size_t)n * k);
    for (size_t j = 0; j < (size_t)n; j++)
      for (size_t l = 0; l < (size_t)k; l++)
        cols[j * k + l] = get(b, b_type, flip_b ? j + l * ldb : l + j * ldb);
    // Like the real one, it picks its order of summation by the shape.
    int ways = 8 + (m + n) % 5;
    for (size_t i = 0; i < (size_t)m; i++) {
      for (size_t l = 0; l < (size_t)k; l++)
        row[l] = get(a, a_type, flip_a ? l + i * lda : i + l * lda);
      for (size_t j = 0; j < (size_t)n; j++) {
        float sum = 0;
        for (int way = 0; way < ways; way++) {
          float part = 0;
          for (int l = way; l < k; l += ways) part += row[l] * cols[j * k + l];
          sum += part;
        }
        put(c, c_type, i + j * ldc, alpha * sum + (beta ? beta * get(c, c_type, i + j * ldc) : 0));
      }
    }
    return true;
  });
  return CUBLAS_STATUS_SUCCESS;
}
