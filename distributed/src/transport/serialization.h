#pragma once

#include "engine/protocol.h"

#include <shardcheck/distributed/fresh_ranks.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

// Binary serialization between processes of the same executable. Each type has one `serialize`
// overload, which lists its fields for both reading and writing.
namespace shardcheck::comm {

/// A byte stream that is either read or written.
class Archive {
 public:
  explicit Archive(bool is_reading) : is_reading(is_reading) {}
  virtual ~Archive() = default;
  /// Reads `size` bytes into `data` if `is_reading`, and otherwise writes them from `data`.
  virtual void transfer_bytes(void* data, size_t size) = 0;

  const bool is_reading;
};

void serialize(Archive& archive, std::string& text);
void serialize(Archive& archive, SharedBuffer& bytes);
void serialize(Archive& archive, at::Tensor& tensor);

template <typename T>
  requires std::is_trivially_copyable_v<T>
void serialize(Archive& archive, T& value) {
  archive.transfer_bytes(&value, sizeof(T));
}

/// Serializes a length. Returns `size` when writing, and the stored length when reading.
inline size_t serialize_size(Archive& archive, size_t size) {
  serialize(archive, size);
  return size;
}

template <typename T>
void serialize(Archive& archive, std::vector<T>& values) {
  values.resize(serialize_size(archive, values.size()));
  if constexpr (std::is_trivially_copyable_v<T>) {
    archive.transfer_bytes(values.data(), values.size() * sizeof(T));
  } else {
    for (T& item : values) {
      serialize(archive, item);
    }
  }
}

template <typename... Ts>
void serialize(Archive& archive, std::variant<Ts...>& variant) {
  const size_t index = serialize_size(archive, variant.index());
  if (archive.is_reading) {
    size_t candidate = 0;
    ((candidate++ == index ? void(variant = Ts()) : void()), ...);
  }
  std::visit([&](auto& alternative) { serialize(archive, alternative); }, variant);
}

template <typename... Fields>
void serialize_fields(Archive& archive, Fields&... fields) {
  (serialize(archive, fields), ...);
}

inline void serialize(Archive& archive, MeshAxis& axis) {
  serialize_fields(archive, axis.name, axis.size);
}

inline void serialize(Archive& archive, TraceEvent& event) {
  serialize_fields(archive, event.name, event.bytes_sent, event.bytes_received, event.peers,
                   event.group, event.dtype, event.batch, event.issue_time, event.completion_time);
}

inline void serialize(Archive& archive, Payload& payload) {
  serialize_fields(archive, payload.text, payload.tensors);
}

inline void serialize(Archive& archive, BlockedOperation& operation) {
  serialize_fields(archive, operation.operation, operation.awaited_ranks);
}

inline void serialize(Archive& archive, RunResult& result) {
  serialize_fields(archive, result.outcome, result.rank, result.message, result.results,
                   result.trace.ranks, result.notes, result.blocked_operations,
                   result.failure_kind);
}

inline void serialize(Archive& archive, SpawnCommand& command) {
  serialize_fields(archive, command.arguments, command.setup, command.use_fork_server);
}

inline void serialize(Archive& archive, Op& op) {
  serialize_fields(archive, op.kind, op.dtype, op.reduction, op.peer, op.tag, op.send_counts,
                   op.recv_counts, op.input);
}

inline void serialize(Archive& archive, GroupKey& key) {
  serialize_fields(archive, key.name, key.members);
}

inline void serialize(Archive& archive, WorkResult& result) {
  serialize_fields(archive, result.work_id, result.outputs, result.source);
}

inline void serialize(Archive& archive, RankTask& task) {
  serialize_fields(archive, task.mesh.axes, task.rank, task.options, task.payload);
}

inline void serialize(Archive& archive, JoinGroupRequest& request) {
  serialize_fields(archive, request.key, request.member);
}

inline void serialize(Archive& archive, EnqueueRequest& request) {
  serialize_fields(archive, request.group, request.batched, request.ops);
}

inline void serialize(Archive& archive, MisuseReport& report) {
  serialize_fields(archive, report.message, report.failure_kind);
}

inline void serialize(Archive& archive, FinishRequest& request) {
  serialize_fields(archive, request.status, request.message, request.result, request.warnings,
                   request.failure_kind);
}

inline void serialize(Archive& archive, EngineReply& reply) {
  serialize_fields(archive, reply.cancelled, reply.results);
}

template <typename T>
T read_value(Archive& archive) {
  T value;
  serialize(archive, value);
  return value;
}

class BinaryWriter final : public Archive {
 public:
  BinaryWriter() : Archive(/*is_reading=*/false) {}
  void transfer_bytes(void* data, size_t size) override {
    bytes.append(static_cast<const char*>(data), size);
  }

  std::string bytes;
};

class BinaryReader final : public Archive {
 public:
  explicit BinaryReader(std::string_view bytes) : Archive(/*is_reading=*/true), remaining_(bytes) {}
  void transfer_bytes(void* data, size_t size) override;

 private:
  std::string_view remaining_;
};

template <typename T>
std::string to_bytes(T value) {
  BinaryWriter writer;
  serialize(writer, value);
  return std::move(writer.bytes);
}

template <typename T>
T from_bytes(std::string_view bytes) {
  BinaryReader reader(bytes);
  return read_value<T>(reader);
}

/// Throws std::invalid_argument unless every tensor is a dense CPU tensor.
void check_serializable(const std::vector<RankTask>& tasks);

/// Wraps `function` to move its result to the CPU, and to throw on the rank if the result is not
/// serializable.
RankFunction with_serializable_result(RankFunction function);

}  // namespace shardcheck::comm
