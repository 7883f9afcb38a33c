#pragma once

#include <shardcheck/reference/layout.h>

#include <ATen/core/Tensor.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <vector>

namespace shardcheck::layers {

/// Differentiable gather and scatter between a padded or packed tensor and its valid tokens.
class TokenGather {
 public:
  /// `layout` is `bshd`, `sbhd` or `thd`.
  TokenGather(Layout layout, SequenceLayout sequences)
      : layout_(layout), sequences_(std::move(sequences)) {
    std::vector<int64_t> index;
    for (const auto& [batch, start, length] : sequences_.spans) {
      for (int64_t token = start; token < start + length; ++token) {
        index.push_back(layout == Layout::sbhd ? token * sequences_.batch + batch
                                               : batch * sequences_.seq_len + token);
      }
    }
    if (std::ssize(index) != sequences_.batch * sequences_.seq_len ||
        !std::ranges::is_sorted(index)) {
      index_ = at::tensor(index, at::kLong);
    }
  }

  const SequenceLayout& get_sequences() const { return sequences_; }

  /// Returns the valid tokens of `x` as [tokens, ...]. Padding is not read.
  at::Tensor gather_tokens(const at::Tensor& x) const {
    const at::Tensor flat = layout_ == Layout::thd ? x : x.flatten(0, 1);
    return index_.defined() ? flat.index_select(0, index_) : flat;
  }

  /// Returns `tokens` [tokens, ...] in the layout, with zeros in the padding.
  at::Tensor scatter_tokens(const at::Tensor& tokens) const {
    std::vector<int64_t> sizes = tokens.sizes().vec();
    sizes[0] = sequences_.batch * sequences_.seq_len;
    at::Tensor flat =
        index_.defined() ? tokens.new_zeros(sizes).index_copy_(0, index_, tokens) : tokens;
    if (layout_ == Layout::thd) {
      return flat;
    }
    return layout_ == Layout::sbhd ? flat.unflatten(0, {sequences_.seq_len, sequences_.batch})
                                   : flat.unflatten(0, {sequences_.batch, sequences_.seq_len});
  }

 private:
  Layout layout_;
  SequenceLayout sequences_;
  /// Each token's index in the flattened batch and sequence axes. Undefined for the identity.
  at::Tensor index_;
};

}  // namespace shardcheck::layers
