#pragma once

#include <shardcheck/distributed/job_ranks.h>

/// Creates a ProcessGroupNCCL; the nccl module's only export. The caller owns one reference.
extern "C" c10d::Backend* shardcheck_make_nccl_backend(const shardcheck::RunningJob::Store& store,
                                                       int rank, int size, c10::Device device);
