// The edge operators on CUDA.
#include "ops/reduce/cuda.h"

#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <map>
#include <mutex>

#include "kernels/reduce/edges/kernels.h"
#include "ops/edges/backend.h"

namespace torch_ext::ops {
namespace {

// Groupings that belong to a CUDA graph. They must last from one replay to the next, so they cannot
// lie in the graph's pool, whose memory serves several tensors in turn.
class GraphMemory {
 public:
  // Never destroyed, since a graph may outlive any static object.
  static GraphMemory& instance() {
    static auto* const memory = new GraphMemory;
    return *memory;
  }

  Tensor allocate(int64_t words, cudaGraph_t graph, c10::Device device) {
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    const c10::cuda::CUDAStreamGuard outside_capture(idle_stream(device));
    auto* held = new Tensor(at::detail::empty_cuda({words}, at::kInt, device, std::nullopt));
    cudaUserObject_t owner = nullptr;
    check_cuda(cudaUserObjectCreate(&owner, held, retire, 1, cudaUserObjectNoDestructorSync));
    check_cuda(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove));
    return *held;
  }

  void free_retired() {
    std::vector<std::unique_ptr<Tensor>> freed_after_unlocking;
    const std::lock_guard lock(mutex_);
    freed_after_unlocking.swap(retired_);
  }

 private:
  // CUDA's own thread calls this, and must not call CUDA.
  static void retire(void* held) {
    const std::lock_guard lock(instance().mutex_);
    instance().retired_.emplace_back(static_cast<Tensor*>(held));
  }

  // Nothing ever runs on it, so its free memory is free for any stream.
  c10::cuda::CUDAStream idle_stream(c10::Device device) {
    const std::lock_guard lock(streams_mutex_);
    cudaStream_t& stream = streams_[device.index()];
    if (stream == nullptr) check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return c10::cuda::getStreamFromExternal(stream, device.index());
  }

  std::mutex mutex_, streams_mutex_;
  std::vector<std::unique_ptr<Tensor>> retired_;
  std::map<c10::DeviceIndex, cudaStream_t> streams_;
};

class CudaEdges final : public EdgeBackend {
  Grouping group(const GroupingRequest& request) const override {
    const c10::Device device = request.keys.device();
    CudaContext context(request.keys);
    auto status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    cudaGraph_t graph = nullptr;
    check_cuda(cudaStreamGetCaptureInfo(context.stream(), &status, &capture, &graph));
    const bool captures = status == cudaStreamCaptureStatusActive;
    GraphMemory::instance().free_retired();
    const Timeline timeline{c10::cuda::getCurrentCUDAStream(), captures ? capture + 1 : 0};
    Grouping grouping = Grouping::find(request, timeline, [&](int64_t words) {
      return captures ? GraphMemory::instance().allocate(words, graph, device)
                      : new_grouping_words(words, device);
    });
    reduce::regroup(grouping.unsorted(), grouping.arrays(), context);
    return grouping;
  }

  void reduce_edges(const SegmentLayout& layout, const Gathered& gathered,
                    const reduce::Reduction& reduction, const Tensor& out) const override {
    CudaContext context(out);
    reduce::reduce_edges(DeviceSegments(layout).view(), gathered.view(layout.width), reduction,
                         to_buffer(out), context);
  }

  void prepare_slopes(const SegmentLayout& layout, const Gathered& gathered,
                      const reduce::Reduction& reduction, const Tensor& grad,
                      const EdgeSlopes& slopes) const override {
    CudaContext context(grad);
    reduce::prepare_slopes(DeviceSegments(layout).view(), gathered.view(layout.width), reduction,
                           to_buffer(grad), slopes.view(), context);
  }

  void source_gradient(const SegmentLayout& layout, const Gathered& gathered,
                       const EdgeSlopes& slopes, const Tensor& out) const override {
    CudaContext context(out);
    reduce::source_gradient(DeviceSegments(layout).view(), gathered.view(layout.width),
                            slopes.view(), to_buffer(out), context);
  }

  void edge_gradient(const EdgeSizes& sizes, const Gathered& gathered, const EdgeSlopes& slopes,
                     bool of_weights, const Tensor& out) const override {
    CudaContext context(out);
    reduce::edge_gradient({gathered.view(sizes.width), slopes.view(), sizes.outer, sizes.edges,
                           of_weights, to_buffer(out)},
                          context);
  }

  void copy_rows(const reduce::TakenRows& taken, const Tensor& out) const override {
    reduce::take_rows(taken, CudaContext(out));
  }
};

}  // namespace

void free_groupings_of_destroyed_graphs() { GraphMemory::instance().free_retired(); }

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_edge_operators<kRunOn<CudaEdges>>(library, c10::DispatchKey::CUDA);
}

}  // namespace torch_ext::ops
