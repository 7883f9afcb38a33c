// The unsupported functions of NCCL's API. They ignore their arguments, so they are defined without
// <nccl.h> and are compatible with every version of it.
#include "unsupported.h"

#define SHARDCHECK_DEFINE_UNSUPPORTED(name)                 \
  extern "C" int name() {                                   \
    return shardcheck::nccl_sim::reject_unsupported(#name); \
  }

SHARDCHECK_DEFINE_UNSUPPORTED(ncclMemAlloc)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclMemFree)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclCommRevoke)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclCommShrink)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclCommGetUniqueId)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclCommGrow)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclCommRegister)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclCommDeregister)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclCommWindowRegister)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclCommWindowDeregister)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclWinGetUserPtr)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclRedOpCreatePreMulSum)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclRedOpDestroy)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclPutSignal)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclSignal)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclWaitSignal)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclGroupSimulateEnd)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclDevCommCreate)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclDevCommDestroy)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclCommQueryProperties)
SHARDCHECK_DEFINE_UNSUPPORTED(ncclResetDebugInit)
