#include "os/shared_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace shardcheck::comm {
namespace {

[[noreturn]] void close_and_throw(int descriptor) {
  const int error = errno;
  close(descriptor);
  throw std::system_error(error, std::generic_category(),
                          "Cannot create shared memory for the rank processes");
}

int create_memory_file(size_t size) {
  const int descriptor = memfd_create("shardcheck", MFD_CLOEXEC);
  if (descriptor < 0 || ftruncate(descriptor, size) != 0) {
    close_and_throw(descriptor);
  }
  return descriptor;
}

void* map_memory_file(size_t size, int descriptor) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) {
    close_and_throw(descriptor);
  }
  return data;
}

}  // namespace

SharedMemory::SharedMemory(size_t size)
    : size_(size),
      descriptor_(create_memory_file(size)),
      data_(map_memory_file(size, descriptor_)) {}

SharedMemory::SharedMemory(size_t size, int descriptor)
    : size_(size), descriptor_(descriptor), data_(map_memory_file(size, descriptor)) {
  close_descriptor();
}

SharedMemory::~SharedMemory() {
  munmap(data_, size_);
  close_descriptor();
}

void SharedMemory::close_descriptor() {
  if (descriptor_ >= 0) {
    close(std::exchange(descriptor_, -1));
  }
}

}  // namespace shardcheck::comm
