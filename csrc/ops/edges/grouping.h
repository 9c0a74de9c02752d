// Edges sorted by one of their ends, and the cache that keeps them for the next call.
//
// The tensors' addresses only choose an entry. Whether it is still right is decided by a
// fingerprint of their contents, since no version counter sees a write through `.data`, in
// inference mode, or by compiled code that reuses a buffer.
#pragma once

#include <functional>

#include "kernels/reduce/edges/grouping.h"
#include "ops/common/checks.h"

namespace torch_ext::ops {

// As reduce::Unsorted, with contiguous tensors.
struct GroupingRequest {
  Tensor keys;
  int64_t groups;
  bool checks_keys;
  reduce::Partners kind;
  Tensor partners;
  int64_t partner_count;
};

// Calls that run one after another, and so may share an entry.
struct Timeline {
  c10::Stream stream;
  // Of the CUDA graph that is being captured, or 0.
  uint64_t capture = 0;

  bool operator==(const Timeline&) const = default;
};

// Holds anything until the device has checked it.
class Grouping {
 public:
  // `allocate` gives a tensor of so many int32 for a new entry.
  static Grouping find(const GroupingRequest& request, const Timeline& timeline,
                       const std::function<Tensor(int64_t)>& allocate);

  reduce::Unsorted unsorted() const;
  reduce::GroupingArrays arrays() const { return {words_.mutable_data_ptr<int32_t>(), edges()}; }

  Tensor edge() const { return part(arrays().edge, edges()); }
  Tensor partner() const { return part(arrays().partner, edges()); }
  Tensor offsets() const { return part(arrays().offsets, request_.groups + 1); }

 private:
  Grouping(GroupingRequest request, Tensor words, uint64_t serial)
      : request_(std::move(request)), words_(std::move(words)), serial_(serial) {}

  int64_t edges() const { return request_.keys.numel(); }
  Tensor part(const int32_t* first, int64_t size) const {
    return words_.narrow(0, first - words_.const_data_ptr<int32_t>(), size);
  }

  GroupingRequest request_;
  Tensor words_;
  uint64_t serial_;
};

// With a header of zeros.
Tensor new_grouping_words(int64_t words, c10::Device device);

// How often the entries in the cache have been sorted. Synchronises.
int64_t count_sorts();
void forget_groupings();
// Only a build with CUDA defines it.
void free_groupings_of_destroyed_graphs();

}  // namespace torch_ext::ops
