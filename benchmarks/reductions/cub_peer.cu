// The toolkit's CUB reductions over fp32, as peers. Each returns a cudaError_t.
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_segmented_reduce.cuh>

extern "C" {

int cub_sum(void* scratch, size_t bytes, cudaStream_t stream, const float* x, float* out,
            int64_t count) {
  return cub::DeviceReduce::Sum(scratch, bytes, x, out, static_cast<int>(count), stream);
}

int cub_argmax(void* scratch, size_t bytes, cudaStream_t stream, const float* x, float* value,
               int64_t* out, int64_t count) {
  return cub::DeviceReduce::ArgMax(scratch, bytes, x, value, out, count, stream);
}

int cub_segment_sum(void* scratch, size_t bytes, cudaStream_t stream, const float* x, float* out,
                    const int64_t* offsets, int64_t count) {
  return cub::DeviceSegmentedReduce::Sum(scratch, bytes, x, out, count, offsets, offsets + 1,
                                         stream);
}
}
