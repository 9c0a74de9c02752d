// Edges sorted by one of their ends, the key, and kept with a fingerprint of what was sorted.
#pragma once

#include "kernels/reduce/indices.h"

namespace torch_ext::reduce {

struct GroupingHeader {
  uint64_t fingerprint;
  uint64_t sorts;
};

// The arrays are one allocation of int32 words, in this order.
struct GroupingArrays {
  static constexpr int64_t kHeaderWords = sizeof(GroupingHeader) / sizeof(int32_t);

  // On CUDA it may be null, for a sort that is not kept.
  GroupingHeader* header;
  // For each place in the sorted order, the edge, and its other end, or -1 if that is no row.
  int32_t* edge;
  int32_t* partner;
  // An entry more than there are groups. Edges in no group come after the last.
  int32_t* offsets;

  GroupingArrays(int32_t* words, int64_t edges)
      : header(reinterpret_cast<GroupingHeader*>(words)),
        edge(words + kHeaderWords),
        partner(edge + edges),
        offsets(partner + edges) {}

  static int64_t words(int64_t edges, int64_t groups) {
    return kHeaderWords + 2 * edges + groups + 1;
  }
};

// A bijection in which every bit of the input reaches every bit of the result.
TX_HOST_DEVICE uint64_t scramble(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
  return bits ^ bits >> 31;
}

enum class Partners : uint8_t { None, Listed, Offsets };

struct Unsorted {
  int64_t edges;
  Indices keys;
  int64_t groups;
  // Else a key out of range puts its edge in no group.
  bool checks_keys;
  // The other end of each edge, or the offsets of segments that run along the edges.
  Partners kind;
  Indices partners;
  int64_t partner_count;
  // Differs between any two allocations, so that what memory held before matches no fingerprint.
  uint64_t salt;

  TX_HOST_DEVICE int64_t partner_entries() const {
    return kind == Partners::None ? 0 : kind == Partners::Listed ? edges : partner_count + 1;
  }

  // The fingerprint is the salt plus a term for each entry of the keys, and then of the partners.
  TX_HOST_DEVICE static uint64_t term(int64_t place, int64_t entry) {
    return scramble(static_cast<uint64_t>(place + 1) * 0x9e3779b97f4a7c15U +
                    static_cast<uint64_t>(entry));
  }

  // `groups` for an edge in no group.
  TX_HOST_DEVICE int64_t group_of(int64_t edge) const {
    const int64_t key = keys[edge];
    const bool in_segment =
        kind != Partners::Offsets || (partners[0] <= edge && edge < partners[partner_count]);
    return in_segment && is_within(key, groups) ? key : groups;
  }

  TX_HOST_DEVICE int32_t partner_of(int64_t edge) const {
    const int64_t partner =
        kind == Partners::Listed
            ? partners[edge]
            : count_leading(partner_entries(), [&](int64_t s) { return partners[s] <= edge; }) - 1;
    return is_within(partner, partner_count) ? static_cast<int32_t>(partner) : -1;
  }
};

}  // namespace torch_ext::reduce
