// The double of NCCL. Processes on one host communicate through a mapped file, whose name is in
// the unique id.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "fake_gpu.h"

namespace {

struct Message {
  size_t count;
  ncclDataType_t type;
  alignas(8) char bytes[32 << 20];
};

// Calls alternate between two messages, since a rank can be at most one call ahead.
struct RankSlot {
  std::atomic<int> joined;
  int gpu;
  std::atomic<long> sent;
  Message messages[2];
};

const char* last_warning = "";

ncclResult_t warn(ncclResult_t result, const char* words) {
  last_warning = words;
  const char* path = getenv("NCCL_DEBUG") ? getenv("NCCL_DEBUG_FILE") : nullptr;
  if (FILE* log = path ? fopen(path, "w") : nullptr)
    fprintf(log, "NCCL WARN %s\n", words), fclose(log);
  return result;
}

}  // namespace

struct ncclComm {
  RankSlot* slots;
  int rank, world, gpu;
  long calls = 0;
  bool aborted = false;
  ncclResult_t error = ncclSuccess;

  template <class T>
  void sum(long call, T* out, size_t count) const {
    for (size_t i = 0; i < count; i++) {
      out[i] = 0;
      // As in a ring, each element's sum starts at another rank.
      for (int turn = 0; turn < world; turn++) {
        out[i] += ((T*)slots[(i + turn) % world].messages[call % 2].bytes)[i];
      }
    }
  }
};

ncclResult_t ncclGetVersion(int* version) {
  return *version = fake::setting("DOUBLE_NCCL", 23007), ncclSuccess;
}
const char* ncclGetLastError(ncclComm_t) { return last_warning; }

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  // The name comes last, so that an id that is cut short does not work.
  memset(id, 0, sizeof *id);
  char* name = strcpy(id->internal + 100, "/dev/shm/nccl-double-XXXXXX");
  return close(mkstemp(name)), ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int world, ncclUniqueId id, int rank) {
  int file = open(id.internal + 100, O_RDWR), gpu = fake::current_gpu();
  REQUIRE(file >= 0 && !ftruncate(file, world * sizeof(RankSlot)),
          "an id that ncclGetUniqueId did not make");
  auto* slots = (RankSlot*)mmap(nullptr, world * sizeof(RankSlot), PROT_READ | PROT_WRITE,
                                MAP_SHARED, file, 0);
  REQUIRE(rank < world && !slots[rank].joined, "rank %d cannot join", rank);
  slots[rank].gpu = gpu, slots[rank].joined = 1;
  for (int other = 0; other < world; other++) {
    while (!slots[other].joined) usleep(1000);
  }
  unlink(id.internal + 100);
  while (fake::setting("DOUBLE_JOIN_HANG", 0)) sleep(1);
  bool sharing = fake::setting("DOUBLE_NCCL", 23007) >= 23000 &&
                 fake::setting("NCCL_MULTI_RANK_GPU_ENABLE", 0);
  for (int a = 0; a < world; a++) {
    for (int b = 0; b < a; b++) {
      if (slots[a].gpu == slots[b].gpu && (!sharing || fake::setting("DOUBLE_NO_SHARING", 0))) {
        return warn(ncclInvalidUsage, "two ranks on one GPU");
      }
    }
  }
  fake::note("join %d of %d on GPU %d", rank, world, gpu);
  return *comm = new ncclComm{slots, rank, world, gpu}, ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  REQUIRE(!comm->aborted && comm->gpu == fake::current_gpu(), "an aborted or foreign communicator");
  REQUIRE(op == ncclSum && (type == ncclFloat32 || type == ncclInt64), "not a sum of f32 or i64");
  size_t bytes = count * (type == ncclInt64 ? 8 : 4);
  REQUIRE(bytes <= sizeof Message::bytes, "the double cannot carry %zu bytes", bytes);
  fake::check_span(from, bytes, "the input of an all-reduce");
  fake::check_span(to, bytes, "the result of an all-reduce");
  fake::note("all-reduce %zu %s", count, type == ncclInt64 ? "i64" : "f32");
  fake::enqueue(stream, [=, call = ++comm->calls] {
    if (comm->aborted) return true;
    if (fake::fails_at("DOUBLE_NCCL_ERROR", call))
      comm->error = warn(ncclRemoteError, "the cable is cut");
    if (comm->error || fake::fails_at("DOUBLE_NCCL_HANG", call)) return false;
    if (RankSlot& own = comm->slots[comm->rank]; own.sent < call) {
      own.messages[call % 2].count = count, own.messages[call % 2].type = type;
      memcpy(own.messages[call % 2].bytes, from, bytes);
      own.sent = call;
    }
    for (RankSlot* slot = comm->slots; slot < comm->slots + comm->world; slot++) {
      if (slot->sent < call) return false;
      Message& theirs = slot->messages[call % 2];
      REQUIRE(theirs.count == count && theirs.type == type, "ranks differ on all-reduce %ld", call);
    }
    if (type == ncclInt64)
      comm->sum(call, (int64_t*)to, count);
    else
      comm->sum(call, (float*)to, count);
    if (fake::fails_at("DOUBLE_NCCL_CORRUPT", call)) ((char*)to)[bytes - 4] ^= 1;
    return true;
  });
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  REQUIRE(!comm->aborted, "a question to an aborted communicator");
  return *error = comm->error, ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  REQUIRE(!comm->aborted, "a second abort");
  fake::note("abort");
  return comm->aborted = true, ncclSuccess;
}
