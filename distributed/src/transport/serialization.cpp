#include "transport/serialization.h"

#include "process_group/tensor_buffers.h"

#include <ATen/ops/empty_strided.h>

#include <format>
#include <stdexcept>

namespace shardcheck::comm {
namespace {

void check_dense_cpu_tensors(const Payload& payload) {
  for (const at::Tensor& tensor : payload.tensors) {
    if (tensor.defined() && (!tensor.is_cpu() || tensor.layout() != at::kStrided ||
                             tensor.is_nested() || tensor.is_quantized())) {
      throw std::invalid_argument(
          "Payload::tensors must be dense CPU tensors to pass between processes, got " +
          tensor.toString());
    }
  }
}

}  // namespace

void BinaryReader::transfer_bytes(void* data, size_t size) {
  if (size > remaining_.size()) {
    throw std::runtime_error(
        std::format("Truncated message between ranks: expected {} more bytes, got {}. All ranks "
                    "must run the same executable.",
                    size, remaining_.size()));
  }
  copy_bytes(data, remaining_.data(), size);
  remaining_.remove_prefix(size);
}

void serialize(Archive& archive, std::string& text) {
  text.resize(serialize_size(archive, text.size()));
  archive.transfer_bytes(text.data(), text.size());
}

void serialize(Archive& archive, SharedBuffer& bytes) {
  const size_t size = serialize_size(archive, bytes.size());
  if (archive.is_reading) {
    bytes = SharedBuffer(size);
  }
  archive.transfer_bytes(bytes.data(), size);
}

/// Preserves strides, so that process ranks and thread ranks receive identical tensors.
void serialize(Archive& archive, at::Tensor& tensor) {
  bool defined = tensor.defined();
  serialize(archive, defined);
  if (!defined) {
    return;
  }
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  bool requires_grad = false;
  if (!archive.is_reading) {
    tensor = tensor.is_conj() || tensor.is_neg() ? tensor.resolve_conj().resolve_neg() : tensor;
    dtype = tensor.scalar_type();
    sizes = tensor.sizes().vec();
    strides = tensor.strides().vec();
    requires_grad = tensor.requires_grad();
  }
  serialize_fields(archive, dtype, sizes, strides, requires_grad);
  if (archive.is_reading) {
    tensor = at::empty_strided(sizes, strides, dtype);
  }
  archive.transfer_bytes(const_cast<void*>(tensor.const_data_ptr()), get_byte_extent(tensor));
  if (archive.is_reading && requires_grad) {
    tensor.set_requires_grad(true);
  }
}

void check_serializable(const std::vector<RankTask>& tasks) {
  for (const RankTask& task : tasks) {
    check_dense_cpu_tensors(task.payload);
  }
}

RankFunction with_serializable_result(RankFunction function) {
  return [function = std::move(function)](const Rank& rank, const Payload& input) {
    Payload result = function(rank, input);
    move_to_cpu(result.tensors);
    check_dense_cpu_tensors(result);
    return result;
  };
}

}  // namespace shardcheck::comm
