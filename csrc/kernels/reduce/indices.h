// Arrays of indices, as the kernels and the CPU code read them.
#pragma once

#include "kernels/core/matrix.h"
#include "kernels/reduce/operators.h"

namespace torch_ext::reduce {

// Contiguous int32 or int64.
struct Indices : Buffer {
  TX_HOST_DEVICE int64_t operator[](int64_t i) const {
    return dtype == DType::Int64 ? static_cast<const int64_t*>(data)[i]
                                 : static_cast<const int32_t*>(data)[i];
  }

  TX_HOST_DEVICE const void* address(int64_t i) const {
    return static_cast<const char*>(data) + i * (dtype == DType::Int64 ? 8 : 4);
  }

  // Entries i and i + 1.
  TX_HOST_DEVICE Pair<int64_t> pair(int64_t i) const {
    const auto at = [i](const auto* entries) { return Pair<int64_t>{entries[i], entries[i + 1]}; };
    return dtype == DType::Int64 ? at(static_cast<const int64_t*>(data))
                                 : at(static_cast<const int32_t*>(data));
  }
};

TX_HOST_DEVICE bool is_within(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

// How many of 0 ... size - 1 pass a test that holds up to some point, and then no more.
template <class Test>
TX_HOST_DEVICE int64_t count_leading(int64_t size, Test passes) {
  int64_t first = 0;
  while (size > 0) {
    const int64_t half = size / 2;
    first += passes(first + half) ? size - half : 0;
    size = half;
  }
  return first;
}

// Offsets or lengths for each of several batches of rows, to be laid end to end as flat offsets.
// Unless the segments cover all rows, one more for each batch takes those before the next one's.
struct BatchedIndices {
  Indices indices;
  int64_t batches, count, rows;
  bool are_lengths, cover_rows;

  TX_HOST_DEVICE int64_t per_batch() const { return count + (cover_rows ? 0 : 1); }
  TX_HOST_DEVICE int64_t size() const { return batches * per_batch() + 1; }

  // Entry i is an offset, or the length that ends there.
  TX_HOST_DEVICE int64_t entry(int64_t batch, int64_t i) const {
    if (!are_lengths) return indices[batch * (count + 1) + i];
    return i == 0 ? 0 : indices[batch * count + i - 1];
  }

  // One past the rows would pass as the next batch's, so it becomes -1, which a reduction refuses.
  TX_HOST_DEVICE int64_t flat(int64_t batch, int64_t offset) const {
    return is_within(offset, rows + 1) ? batch * rows + offset : -1;
  }
};

// Finds the segments that hold a row, where they may overlap.
struct CoverIndex {
  // All are int64, in the order of the segments' starts.
  const int64_t* segment = nullptr;
  const int64_t* start = nullptr;
  // 0 for an empty segment.
  const int64_t* end = nullptr;
  // A Fenwick tree: entry i - 1 is the greatest end among the (i & -i) segments before i.
  // A negative entry is the complement of a bound for all that are before i.
  const int64_t* greatest_end = nullptr;
  int64_t count = 0;

  // Calls visit(segment, start, end) for those that hold any row from `first` to `last`, in a
  // fixed order. A right `guess` of how many begin up to `last` saves the search.
  template <class Visit>
  TX_HOST_DEVICE void for_each(int64_t first, int64_t last, Visit visit, int64_t guess = 0) const {
    const auto has_begun = [&](int64_t i) { return start[i] <= last; };
    const bool is_right =
        guess > 0 && has_begun(guess - 1) && (guess == count || !has_begun(guess));
    int64_t begun = is_right ? guess : count_leading(count, has_begun);
    while (begun > 0) {
      const int64_t entry = greatest_end[begun - 1];
      if ((entry < 0 ? ~entry : entry) <= first) {
        begun = entry < 0 ? 0 : begun & (begun - 1);
      } else if (end[--begun] > first) {
        visit(segment[begun], start[begun], end[begun]);
      }
    }
  }
};

}  // namespace torch_ext::reduce
