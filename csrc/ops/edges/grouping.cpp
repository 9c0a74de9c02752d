#include "ops/edges/grouping.h"

#include <ATen/ops/empty.h>

#include <list>
#include <mutex>

#include "ops/common/buffers.h"
#include "ops/common/device.h"

namespace torch_ext::ops {
namespace {

constexpr size_t kMaxEntries = 64;
// Of one role, among those that are dead or slices of one tensor: most are never used again.
constexpr int kMaxRivals = 4;
// Layers that add self-loops build the same index anew at each call, so an entry outlives its
// tensors by this many lookups.
constexpr uint64_t kGraceLookups = 64;
// But no more than this outlives a lookup that none of the dead could serve.
constexpr size_t kMaxDeadBytes = 16 << 20;

// A tensor's memory, which this does not keep alive.
class WeakMemory {
 public:
  explicit WeakMemory(const Tensor& tensor)
      : storage_(tensor.storage().getWeakStorageImpl()), offset_(tensor.storage_offset()) {}

  bool is_dead() const { return storage_.expired(); }
  bool shares_storage(const WeakMemory& other) const { return storage_ == other.storage_; }
  bool operator==(const WeakMemory&) const = default;

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  int64_t offset_;
};

// What a grouping is for.
struct Role {
  Timeline timeline;
  bool checks_keys;
  reduce::Partners kind;
  // Tells the two rows of an edge_index apart.
  bool starts_storage;

  bool operator==(const Role&) const = default;
};

struct Entry {
  Role role;
  std::array<int64_t, 3> sizes;
  // Of the keys and the partners.
  std::array<WeakMemory, 2> memory;
  Tensor words;
  uint64_t serial;
  uint64_t last_lookup;

  bool is_dead() const { return memory[0].is_dead() || memory[1].is_dead(); }
};

struct Cache {
  std::mutex mutex;
  // The most recently used comes first.
  std::list<Entry> entries;
  uint64_t lookups = 0;
};

// Never destroyed, since CUDA may have shut down by then.
Cache& cache() {
  static auto* const instance = new Cache;
  return *instance;
}

}  // namespace

Grouping Grouping::find(const GroupingRequest& request, const Timeline& timeline,
                        const std::function<Tensor(int64_t)>& allocate) {
  const Tensor& keys = request.keys;
  const Role role{timeline, request.checks_keys, request.kind, keys.storage_offset() == 0};
  const std::array sizes{keys.numel(), request.groups, request.partner_count};
  const std::array memory{WeakMemory(keys),
                          WeakMemory(request.partners.defined() ? request.partners : keys)};
  const std::lock_guard lock(cache().mutex);
  std::list<Entry>& entries = cache().entries;
  const uint64_t now = ++cache().lookups;
  entries.remove_if([&](const Entry& entry) {
    const uint64_t capture = entry.role.timeline.capture;
    return (capture != 0 && capture != timeline.capture) ||
           (entry.is_dead() && now - entry.last_lookup > kGraceLookups);
  });

  const auto fitting = [&](auto test) {
    return std::ranges::find_if(entries, [&](const Entry& entry) {
      return entry.role == role && entry.sizes == sizes && test(entry);
    });
  };
  auto found = fitting([&](const Entry& entry) { return entry.memory == memory; });
  if (found == entries.end()) found = fitting([](const Entry& entry) { return entry.is_dead(); });
  if (found == entries.end()) {
    int rivals = 1;
    entries.remove_if([&](const Entry& entry) {
      return entry.role == role && (entry.is_dead() || entry.memory[0].shares_storage(memory[0])) &&
             ++rivals > kMaxRivals;
    });
    size_t dead_bytes = 0;
    entries.remove_if([&](const Entry& entry) {
      return entry.is_dead() && (dead_bytes += entry.words.nbytes()) > kMaxDeadBytes;
    });
    if (entries.size() == kMaxEntries) entries.pop_back();
    const int64_t words = reduce::GroupingArrays::words(keys.numel(), request.groups);
    entries.push_front({role, sizes, memory, allocate(words), now, now});
  } else {
    entries.splice(entries.begin(), entries, found);
  }
  Entry& entry = entries.front();
  entry.memory = memory;
  entry.last_lookup = now;
  return {request, entry.words, entry.serial};
}

reduce::Unsorted Grouping::unsorted() const {
  return {edges(),
          {to_buffer(request_.keys)},
          request_.groups,
          request_.checks_keys,
          request_.kind,
          {to_buffer(request_.partners)},
          request_.partner_count,
          reduce::scramble(serial_)};
}

Tensor new_grouping_words(int64_t words, c10::Device device) {
  Tensor result = at::empty({words}, at::TensorOptions(device).dtype(at::kInt));
  result.narrow(0, 0, reduce::GroupingArrays::kHeaderWords).zero_();
  return result;
}

int64_t count_sorts() {
  const std::lock_guard lock(cache().mutex);
  int64_t sorts = 0;
  for (const Entry& entry : cache().entries) {
    if (entry.role.timeline.capture != 0) continue;
    if (entry.words.is_cuda()) entry.role.timeline.stream.synchronize();
    const Tensor header = entry.words.narrow(0, 0, reduce::GroupingArrays::kHeaderWords).cpu();
    sorts += static_cast<int64_t>(
        static_cast<const reduce::GroupingHeader*>(header.const_data_ptr())->sorts);
  }
  return sorts;
}

void forget_groupings() {
  if constexpr (kHasCuda) free_groupings_of_destroyed_graphs();
  const std::lock_guard lock(cache().mutex);
  cache().entries.clear();
}

}  // namespace torch_ext::ops
