// Launches on one stream run in order, so each stream has one counter. A captured launch may later
// run on any stream, beside other graphs, so each stream of each capture has one too, for as long
// as its graph lives. They are static memory: nothing is allocated or cleared, also in a capture.
#include <compare>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "kernels/gemm/hopper/counters.h"

namespace torch_ext::gemm::hopper {
namespace {

constexpr int kCounters = 1 << 16;
__device__ unsigned counters[kCounters];

struct Owner {
  int device;
  // The capture's id and the stream's handle, or else the stream's id, since handles are reused.
  unsigned long long id;
  cudaStream_t captured_stream;
  bool is_captured;

  auto operator<=>(const Owner&) const = default;
};

class Pool {
 public:
  // Never destroyed, since a graph may outlive it at exit.
  static Pool& instance() {
    static Pool* const pool = new Pool;
    return *pool;
  }

  // The index of the owner's counter, and whether it is new.
  std::optional<std::pair<int, bool>> find_or_take(const Owner& owner) {
    const std::scoped_lock lock(mutex_);
    if (const auto known = taken_.find(owner); known != taken_.end())
      return {{known->second, false}};
    if (std::ssize(taken_) == kCounters) return std::nullopt;
    int index = static_cast<int>(taken_.size());
    if (!returned_.empty()) {
      index = returned_.back();
      returned_.pop_back();
    }
    taken_.emplace(owner, index);
    return {{index, true}};
  }

  void give_back(const Owner& owner) {
    const std::scoped_lock lock(mutex_);
    returned_.push_back(taken_.extract(owner).mapped());
  }

 private:
  std::mutex mutex_;
  std::map<Owner, int> taken_;
  std::vector<int> returned_;
};

// CUDA calls back once the graph, its copies and their launches are all gone.
void give_back_after(cudaGraph_t graph, const Owner& owner) {
  const cudaHostFn_t give_back = [](void* pointer) {
    const std::unique_ptr<Owner> owner(static_cast<Owner*>(pointer));
    Pool::instance().give_back(*owner);
  };
  cudaUserObject_t object;
  check_cuda(cudaUserObjectCreate(&object, new Owner(owner), give_back, 1,
                                  cudaUserObjectNoDestructorSync));
  check_cuda(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
}

}  // namespace

unsigned* counter_for(const Context& context) {
  Owner owner{context.device()};
  cudaStreamCaptureStatus status;
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamGetCaptureInfo(context.stream(), &status, &owner.id, &graph));
  if (status == cudaStreamCaptureStatusInvalidated) return nullptr;
  owner.is_captured = status == cudaStreamCaptureStatusActive;
  if (owner.is_captured) {
    owner.captured_stream = context.stream();
  } else {
    check_cuda(cudaStreamGetId(context.stream(), &owner.id));
  }

  thread_local std::pair<Owner, unsigned*> last{};
  if (last.second != nullptr && last.first == owner) return last.second;
  const auto found = Pool::instance().find_or_take(owner);
  if (!found) return nullptr;
  const auto [index, is_new] = *found;
  if (is_new && owner.is_captured) give_back_after(graph, owner);
  void* first = nullptr;
  check_cuda(cudaGetSymbolAddress(&first, counters));
  last = {owner, static_cast<unsigned*>(first) + index};
  return last.second;
}

}  // namespace torch_ext::gemm::hopper
